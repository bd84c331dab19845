#include "engine/analysis/doctor/doctor.h"

#include "engine/analysis/values/damage.h"
#include "engine/formats/locate.h"
#include "engine/formats/series.h"

#include <cmath>

namespace shardscope {
namespace {

struct ListedCheckpoint {
    CheckpointRef checkpoint;
    std::optional<Index> step;
    std::string error;
};

std::vector<ListedCheckpoint> listInOrderOfSteps(const DoctorRequest& request, const OpenFunction& open) {
    std::vector<ListedCheckpoint> entries;
    for (const CheckpointRef& given : request.checkpoints) {
        const std::vector<Location> paths = given.otherFolders.empty() && Location(given.path).isFolder()
                                                ? checkpointsIn(given.path)
                                                : std::vector<Location>();
        if (paths.size() < 2) {
            entries.push_back({given, open(given)->state.step});
            continue;
        }
        for (const Location& path : paths) {
            ListedCheckpoint& entry = entries.emplace_back(ListedCheckpoint{given});
            entry.checkpoint.path = path.string();
            entry.error = damageIn(false, [&] { entry.step = open(entry.checkpoint)->state.step; });
            if (!entry.error.empty())
                entry.step = numberInName(path.name());
        }
    }
    if (std::ranges::all_of(entries, [](const ListedCheckpoint& entry) { return entry.step.has_value(); }))
        std::ranges::stable_sort(entries, {}, &ListedCheckpoint::step);
    return entries;
}

std::vector<Finding> suddenChanges(const std::vector<LayerChange>& changes, const CheckpointHealth& before) {
    std::vector<Finding> findings;
    for (const LayerChange& change : changes) {
        // An infinite score stands for new NaN or Inf, which have their own finding.
        if (changes.size() < 3 || change.score < suddenScore || std::isinf(change.score))
            continue;
        findings.push_back(
            {.severity = Severity::Warning,
             .code = std::string(suddenChangeCode),
             .message = fmt::format("since {}, layer {} changed {:.3g} times as much as the median layer",
                                    before.step ? fmt::format("step {}", *before.step) : before.path, change.layer,
                                    change.score),
             .advice = "If the loss spiked in between, start looking here, and resume from before it.",
             .tensors = {change.tensor}});
    }
    return findings;
}

void append(std::vector<Finding>& findings, const std::vector<Finding>& more) {
    findings.insert(findings.end(), more.begin(), more.end());
}

} // namespace

std::vector<Finding> diagnose(const Layout& layout, const Examination& examination, const std::vector<Layer>& layers,
                              Task& task) {
    std::vector<Finding> found = diagnoseValues(layout, examination);
    append(found, checkReplicas(layout, contentsOf(layout), task).findings);
    append(found, diagnoseTraining(layout, examination, layers));
    proposeFixes(found, layout, examination);
    return found;
}

DoctorReply consultDoctor(const DoctorRequest& request, const OpenFunction& open, Task& task) {
    if (request.checkpoints.empty())
        refuse("no checkpoint is given");
    DoctorReply reply{.healthy = true};
    std::shared_ptr<const Layout> earlier;
    Index earlierIndex = 0;
    const std::vector<ListedCheckpoint> entries = listInOrderOfSteps(request, open);
    for (const ListedCheckpoint& entry : entries) {
        CheckpointHealth health{.path = entry.checkpoint.path, .step = entry.step};
        if (entry.error.empty()) {
            const std::shared_ptr<const Layout> layout = open(entry.checkpoint);
            const Examination examination = examine(*layout, layout->whole() ? earlier.get() : nullptr, task);
            const std::vector<Layer> layers = layersOf(examination);
            health.path = layout->location().string();
            for (const Layer& layer : layers)
                health.layers.push_back(layer.statistics);
            std::vector<Finding> found = diagnose(*layout, examination, layers, task);
            if (earlier && layout->whole()) {
                const CheckpointHealth& before = reply.checkpoints[earlierIndex];
                reply.intervals.push_back(
                    {earlierIndex, std::ssize(reply.checkpoints), rankChanges(before.layers, layers)});
                append(found, suddenChanges(reply.intervals.back().layers, before));
            }
            health.findings = layout->findings;
            proposeFixes(health.findings, *layout, examination);
            if (&entry != &entries.back())
                dropNewerCheckpointWarning(health.findings);
            append(health.findings, condensed(std::move(found)));
            if (layout->whole()) {
                earlier = layout;
                earlierIndex = std::ssize(reply.checkpoints);
            }
        } else {
            health.findings = {unreadableCheckpoint(entry.error)};
        }
        rankFindings(health.findings);
        health.healthy = !hasError(health.findings);
        reply.healthy = reply.healthy && health.healthy;
        if (reply.healthy) {
            reply.lastHealthyPath = health.path;
            reply.lastHealthyStep = health.step;
        }
        reply.checkpoints.push_back(std::move(health));
    }
    return reply;
}

} // namespace shardscope
