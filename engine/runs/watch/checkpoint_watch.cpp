#include "engine/runs/watch/checkpoint_watch.h"

#include "engine/analysis/verify/non_finite.h"
#include "engine/formats/open.h"
#include "engine/formats/series.h"
#include "engine/runs/watch/series.h"

#include <set>

namespace shardscope {
namespace {

struct FolderStamp {
    std::size_t fingerprint = 0;
    double written = 0;
};

FolderStamp stampOfFolder(const fs::path& folder, bool everyFile) {
    FolderStamp stamp;
    const auto add = [&](const fs::path& path) {
        std::error_code gone;
        const auto time = std::chrono::file_clock::to_sys(fs::last_write_time(path, gone)).time_since_epoch();
        stamp.fingerprint += std::hash<std::string>()(fmt::format("{} {}", path.string(), gone ? 0 : time.count()));
        if (!gone)
            stamp.written = std::max(stamp.written, std::chrono::duration<double>(time).count());
    };
    add(folder);
    std::error_code error;
    for (fs::recursive_directory_iterator entry(folder, error), end; everyFile && !error && entry != end;
         entry.increment(error))
        add(entry->path());
    return stamp;
}

} // namespace

double savedAt(const fs::path& checkpoint) {
    return stampOfFolder(checkpoint, true).written;
}

void CheckpointWatch::update(const std::vector<fs::path>& checkpoints, Task& task) {
    const std::set<fs::path> listed(checkpoints.begin(), checkpoints.end());
    std::erase_if(m_verdicts, [&](const auto& entry) { return !listed.contains(entry.first); });
    for (const fs::path& path : checkpoints)
        verify(path, m_verdicts[path], task);
}

std::vector<CheckpointWatch::Verdict> CheckpointWatch::verdicts() const {
    std::vector<Verdict> all;
    for (const auto& [path, verdict] : m_verdicts)
        all.push_back(verdict);
    std::ranges::stable_sort(all, {},
                             [](const Verdict& each) { return std::pair(each.checkpoint.step, each.written); });
    return all;
}

void CheckpointWatch::verify(const fs::path& path, Verdict& verdict, Task& task) {
    // A whole checkpoint is looked at again only if files come or go, and a damaged one whenever any is written to.
    const bool wasWhole = !verdict.checkpoint.path.empty() && verdict.checkpoint.damage.empty();
    if (verdict.fingerprint == stampOfFolder(path, !wasWhole).fingerprint)
        return;
    const std::array stamps{stampOfFolder(path, true), stampOfFolder(path, false)};
    const std::string name = path.filename().string();
    Verdict fresh{.checkpoint = {numberInName(name).value_or(0), path.string()}, .written = stamps[0].written};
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
    fresh.fingerprint = stamps[whole ? 1 : 0].fingerprint;
    verdict = std::move(fresh);
}

} // namespace shardscope
