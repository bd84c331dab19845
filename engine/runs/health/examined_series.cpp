#include "engine/analysis/doctor/doctor.h"
#include "engine/analysis/values/damage.h"
#include "engine/runs/health/health.h"
#include "engine/storage/location.h"
#include "engine/support/file.h"

#include <cmath>
#include <map>

namespace shardscope {
namespace {

constexpr Index smallSeriesBytes = Index{512} << 20;
constexpr std::size_t mostRemembered = 4096;

struct Memory {
    /// This tells the checkpoint's version, and the one that it was compared with.
    std::string key;
    std::shared_ptr<const CheckpointHealth> health;
    std::shared_ptr<const std::vector<LayerChange>> changes;
};

struct Survey {
    Index bytes = 0;
    std::uint64_t version = 0;
};

void survey(const Location& path, const FolderEntry& entry, bool whole, Survey& found) try {
    const FileStamp stamp = path.stamp();
    found.bytes += entry.isFolder ? 0 : stamp.size;
    found.version += stamp.inode + static_cast<std::uint64_t>(stamp.modifiedNs);
    if (!entry.isFolder || entry.isLink)
        return;
    for (const FolderEntry& inner : path.list())
        if (whole || found.bytes <= smallSeriesBytes)
            survey(path / inner.name, inner, whole, found);
} catch (const Error&) {
    return; // A run may prune its checkpoints at any time.
}

/// Returns the checkpoint's size, and a text that changes with its files. Without `whole`, it gives up on a large one.
std::pair<Index, std::string> sizeAndVersionOf(const Location& path, bool whole) {
    Survey found;
    survey(path, {.isFolder = path.isFolder()}, whole, found);
    return {found.bytes, fmt::format("{} {}", found.bytes, found.version)};
}

/// Some layers, such as embeddings, always move more than the median one. That is their habit, and no event.
void discountHabits(std::vector<ExaminedCheckpoint>& series) {
    std::map<std::string, std::vector<double>> scores;
    for (const ExaminedCheckpoint& own : series)
        if (own.changes)
            for (const LayerChange& change : *own.changes)
                if (std::isfinite(change.score))
                    scores[change.layer].push_back(change.score);
    for (auto& [layer, own] : scores)
        std::ranges::sort(own);
    for (ExaminedCheckpoint& own : series) {
        if (!own.changes)
            continue;
        auto changes = std::make_shared<std::vector<LayerChange>>(*own.changes);
        auto health = std::make_shared<CheckpointHealth>(*own.health);
        for (LayerChange& change : *changes)
            if (const std::vector<double>& all = scores[change.layer]; all.size() > 1) {
                change.score /= std::max(1.0, all[(all.size() - 1) / 2]);
                if (change.score < suddenScore)
                    std::erase_if(health->findings, [&](const Finding& finding) {
                        return finding.code == suddenChangeCode && finding.tensors.front() == change.tensor;
                    });
            }
        own = {own.checkpoint, health, changes};
    }
}

} // namespace

std::vector<ExaminedCheckpoint> examineSeries(const std::vector<RunCheckpoint>& checkpoints, bool all,
                                              const OpenFunction& open, Task& task) {
    static std::mutex mutex;
    static std::map<std::string, Memory> memories;
    std::vector<ExaminedCheckpoint> series;
    std::vector<std::string> keys;
    Index unreadBytes = 0;
    for (const RunCheckpoint& checkpoint : checkpoints) {
        std::unique_lock lock(mutex);
        const auto found = memories.find(checkpoint.path);
        const Memory known = found == memories.end() ? Memory() : found->second;
        lock.unlock();
        const bool skip = !all && !known.health && unreadBytes > smallSeriesBytes;
        const auto [bytes, version] =
            skip ? std::pair<Index, std::string>() : sizeAndVersionOf(checkpoint.path, all || known.health);
        keys.push_back(version + (series.empty() ? "" : series.back().checkpoint.path));
        series.push_back(known.key == keys.back() ? ExaminedCheckpoint{checkpoint, known.health, known.changes}
                                                  : ExaminedCheckpoint{checkpoint});
        unreadBytes += series.back().health ? 0 : bytes;
    }
    for (std::size_t at = 0; at < series.size() && (all || unreadBytes <= smallSeriesBytes); ++at) {
        ExaminedCheckpoint& own = series[at];
        if (own.health)
            continue;
        // One pair at a time costs a second reading of each, but a cancelled examination keeps what it has done.
        DoctorRequest request{{{.path = own.checkpoint.path}}};
        if (at > 0 && !series[at - 1].health->layers.empty())
            request.checkpoints.insert(request.checkpoints.begin(), {.path = series[at - 1].checkpoint.path});
        DoctorReply reply;
        const std::string error = damageIn(false, [&] { reply = consultDoctor(request, open, task); });
        CheckpointHealth health = error.empty() ? std::move(reply.checkpoints.back())
                                                : CheckpointHealth{.findings = {unreadableCheckpoint(error)}};
        dropNewerCheckpointWarning(health.findings);
        own.health = std::make_shared<CheckpointHealth>(std::move(health));
        own.changes = std::make_shared<std::vector<LayerChange>>(
            reply.intervals.empty() ? std::vector<LayerChange>() : std::move(reply.intervals.back().layers));
        const std::scoped_lock lock(mutex);
        if (memories.size() >= mostRemembered)
            memories.clear();
        memories[own.checkpoint.path] = {keys[at], own.health, own.changes};
    }
    for (ExaminedCheckpoint& own : series)
        if (own.health && !own.health->healthy)
            own.checkpoint.damage = own.health->findings.front().message;
    discountHabits(series);
    return series;
}

} // namespace shardscope
