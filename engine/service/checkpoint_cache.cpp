#include "engine/conversion/edits/apply.h"
#include "engine/formats/lightning/lightning.h"
#include "engine/formats/open.h"
#include "engine/messages/checkpoint.h"
#include "engine/models/model.h"
#include "engine/runs/config/prediction.h"
#include "engine/service/context.h"

#include <chrono>
#include <list>

namespace shardscope {
namespace {

using Clock = std::chrono::steady_clock;

std::optional<FileStamp> stampIfAny(const Location& location) try { return location.stamp(); } catch (const Error&) {
    return std::nullopt;
}

/// These change when a file or a checkpoint comes or goes.
std::vector<std::optional<FileStamp>> folderStamps(const CheckpointRef& checkpoint, const Layout& layout) {
    std::vector stamps{stampIfAny(checkpoint.path), stampIfAny(layout.folder),
                       stampIfAny(layout.folder.parent() / "latest")};
    if (!layout.tag.empty())
        stamps.push_back(stampIfAny(layout.folder.parent()));
    // A Trainer's newer steps appear beside its checkpoint-N.
    for (const Location& step : {layout.folder, layout.folder.parent()})
        if (step.name().starts_with("checkpoint-"))
            stamps.push_back(stampIfAny(step.parent()));
    if (layout.model)
        stamps.push_back(stampIfAny(layout.model->configFile));
    for (const std::string& folder : checkpoint.otherFolders)
        stamps.push_back(stampIfAny(folder));
    return stamps;
}

bool hasSameFiles(const Layout& layout) {
    const auto isSame = [](const File& file) {
        return stampIfAny(file.location) ==
               (file.status == FileStatus::Missing ? std::nullopt : std::optional(file.stamp));
    };
    return std::ranges::all_of(layout.files, isSame) &&
           std::ranges::all_of(layout.otherModels, [](const auto& other) { return hasSameFiles(*other); });
}

} // namespace

struct CheckpointCache::Entries {
    struct Entry {
        /// Its rules and names are held as text.
        CheckpointRef checkpoint;
        /// This is held while the checkpoint is opened, so that simultaneous requests read the headers once.
        std::timed_mutex opening;
        std::shared_ptr<const Layout> layout;
        std::vector<std::optional<FileStamp>> folders;
        Clock::time_point checked;

        bool isCurrent() {
            if (!layout || folders != folderStamps(checkpoint, *layout))
                return false;
            if (checkpoint.plannedRun.has_value())
                return true;
            // A view's burst of requests must not ask a parallel file system about thousands of files each.
            if (layout->files.size() > 256 && Clock::now() - checked < std::chrono::seconds(2))
                return true;
            checked = Clock::now();
            return hasSameFiles(*layout);
        }
    };

    std::shared_ptr<Entry> obtain(const CheckpointRef& checkpoint) {
        constexpr std::size_t capacity = 6;
        const std::scoped_lock lock(mutex);
        const auto known =
            std::ranges::find_if(recent, [&](const auto& entry) { return entry->checkpoint == checkpoint; });
        if (known == recent.end())
            recent.emplace_front(std::make_shared<Entry>())->checkpoint = checkpoint;
        else
            recent.splice(recent.begin(), recent, known);
        recent.resize(std::min(recent.size(), capacity));
        return recent.front();
    }

    /// The window opens a save folder, and from then on names the step that it found there.
    void shareWithItsFolder(const Entry& opened) {
        CheckpointRef step = opened.checkpoint;
        step.path = opened.layout->folder.string();
        if (opened.layout->tag.empty() || !opened.layout->entry.empty() || !step.otherFolders.empty() ||
            !step.edits.empty() || step == opened.checkpoint)
            return;
        const auto entry = obtain(step);
        if (const std::unique_lock lock(entry->opening, std::try_to_lock); lock && !entry->layout) {
            entry->layout = opened.layout;
            entry->folders = folderStamps(step, *opened.layout);
            entry->checked = opened.checked;
        }
    }

    std::mutex mutex;
    std::list<std::shared_ptr<Entry>> recent;
};

CheckpointCache::CheckpointCache() : m_entries(std::make_unique<Entries>()) {}

CheckpointCache::~CheckpointCache() = default;

std::shared_ptr<const Layout> CheckpointCache::open(const CheckpointRef& checkpoint, Task& task) {
    const OpenOptions options{{checkpoint.otherFolders.begin(), checkpoint.otherFolders.end()},
                              checkpoint.rules.read(),
                              checkpoint.names.read(),
                              checkpoint.model,
                              checkpoint.base};
    CheckpointRef key = checkpoint;
    key.rules.text = options.rules;
    key.names.text = options.names;
    const auto entry = m_entries->obtain(key);
    std::unique_lock lock(entry->opening, std::defer_lock);
    while (!lock.try_lock_for(std::chrono::milliseconds(50)))
        task.checkCancelled();
    if (!entry->isCurrent()) {
        entry->layout.reset();
        const auto edited = [&] {
            const InputOpener openOther = [&](const CheckpointRef& other) { return open(other, task); };
            const std::shared_ptr<const Layout> stored = openOther(checkpoint.unedited());
            return withEdits(*stored, checkpoint, openOther, lightning::ownFormatOf(*stored));
        };
        entry->layout = std::make_shared<const Layout>(!checkpoint.edits.empty() ? edited()
                                                       : checkpoint.plannedRun.has_value()
                                                           ? plannedLayout(*checkpoint.plannedRun, checkpoint.path)
                                                           : openCheckpoint(checkpoint.path, options, task));
        entry->folders = folderStamps(checkpoint, *entry->layout);
        entry->checked = Clock::now();
        m_entries->shareWithItsFolder(*entry);
    }
    return entry->layout;
}

} // namespace shardscope
