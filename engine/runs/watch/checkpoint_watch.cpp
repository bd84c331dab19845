#include "engine/runs/watch/checkpoint_watch.h"

#include "engine/analysis/verify/non_finite.h"
#include "engine/formats/open.h"
#include "engine/formats/series.h"
#include "engine/messages/events.h"
#include "engine/runs/watch/series.h"

#include <set>

namespace shardscope {
namespace {

/// A whole checkpoint that nobody has written to for so many seconds is taken to be finished.
constexpr double quietSeconds = 120;

struct FolderStamp {
    std::size_t fingerprint = 0;
    double written = 0;
    fs::path largest;

    void add(const fs::path& path) {
        std::error_code gone;
        const auto time = std::chrono::file_clock::to_sys(fs::last_write_time(path, gone)).time_since_epoch();
        fingerprint += std::hash<std::string>()(fmt::format("{} {}", path.string(), gone ? 0 : time.count()));
        if (!gone)
            written = std::max(written, std::chrono::duration<double>(time).count());
    }
};

FolderStamp stampOfFolder(const fs::path& folder) {
    FolderStamp stamp;
    stamp.add(folder);
    std::uintmax_t most = 0;
    std::error_code error;
    for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
        stamp.add(entry->path());
        std::error_code noFile;
        if (const std::uintmax_t size = entry->file_size(noFile); !noFile && size > most) {
            most = size;
            stamp.largest = entry->path();
        }
    }
    return stamp;
}

std::size_t glanceAt(const fs::path& folder, const fs::path& largest) {
    FolderStamp stamp;
    stamp.add(folder);
    stamp.add(largest);
    return stamp.fingerprint;
}

} // namespace

double savedAt(const fs::path& checkpoint) {
    return stampOfFolder(checkpoint).written;
}

void CheckpointWatch::update(const std::vector<fs::path>& checkpoints, Task& task) {
    const std::set<fs::path> listed(checkpoints.begin(), checkpoints.end());
    std::erase_if(m_watched, [&](const auto& entry) { return !listed.contains(entry.first); });
    for (const fs::path& path : checkpoints)
        verify(path, m_watched[path], task);
}

std::vector<CheckpointWatch::Verdict> CheckpointWatch::verdicts() const {
    std::vector<Verdict> all;
    for (const auto& [path, watched] : m_watched)
        all.push_back(watched.verdict);
    std::ranges::stable_sort(all, {},
                             [](const Verdict& each) { return std::pair(each.checkpoint.step, each.written); });
    return all;
}

void CheckpointWatch::verify(const fs::path& path, Watched& watched, Task& task) {
    const Verdict& verdict = watched.verdict;
    const bool wasWhole = !verdict.checkpoint.path.empty() && verdict.checkpoint.damage.empty();
    // A run keeps many checkpoints of thousands of files, which a file server cannot look at every few seconds.
    if (wasWhole && secondsSinceEpoch() - verdict.written > quietSeconds &&
        watched.glance == glanceAt(path, watched.largest))
        return;
    const FolderStamp stamp = stampOfFolder(path);
    if (watched.fingerprint == stamp.fingerprint)
        return;
    const std::size_t glance = glanceAt(path, stamp.largest);
    const std::string name = path.filename().string();
    Verdict fresh{.checkpoint = {numberInName(name).value_or(0), path.string()}, .written = stamp.written};
    try {
        const Layout layout = openCheckpoint(path, {}, task);
        fresh.checkpoint.step = layout.state.step.value_or(fresh.checkpoint.step);
        if (const std::optional<double> samples = py::scalarOf(layout.state.other["global_samples"]))
            fresh.samples = static_cast<Index>(*samples);
        requireWhole(layout);
        if (const std::optional<Finding> diverged = sampleForNonFinite(layout))
            fresh.checkpoint.damage = diverged->message;
    } catch (const Error& error) {
        task.checkCancelled();
        fresh.checkpoint.damage = error.what();
    }
    const bool whole = fresh.checkpoint.damage.empty();
    if (verdict.checkpoint.path.empty() || whole != wasWhole) {
        if (m_log.size() == maxLogLines)
            m_log.erase(m_log.begin());
        m_log.push_back({fresh.written, fresh.checkpoint.step, std::nullopt, whole ? Severity::Note : Severity::Warning,
                         whole ? name + " is whole"
                               : fmt::format("{} is not whole, or not yet: {}", name, fresh.checkpoint.damage)});
    }
    watched = {std::move(fresh), stamp.fingerprint, glance, stamp.largest};
}

} // namespace shardscope
