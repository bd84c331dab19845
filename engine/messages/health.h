#pragma once

// These requests and replies lead from a run's curves to a layer, a rank or another run.

#include "engine/messages/analysis.h"
#include "engine/messages/runs.h"

#include <cmath>

namespace shardscope {

/// A cell of a health map is one of these levels, or one between `calm` and `highest`.
namespace health_level {
inline constexpr int unknown = 0;
inline constexpr int calm = 1;
inline constexpr int perDoubling = 12;
inline constexpr int highest = calm + 5 * perDoubling;
inline constexpr int notFinite = highest + 1;

inline int of(double change) {
    return !std::isfinite(change)
               ? notFinite
               : std::min(highest,
                          calm + static_cast<int>(std::lround(perDoubling * std::log2(std::max(1.0, change)))));
}
inline double changeAt(int level) {
    return std::exp2(static_cast<double>(level - calm) / perDoubling);
}
} // namespace health_level

/// How much each layer has changed, over the steps. A cell of several samples shows the worst.
struct HealthMap {
    /// The layers are in the model's order.
    std::vector<std::string> layers;
    /// Column c covers `stepsPerColumn` steps, from firstStep + c x stepsPerColumn on.
    Index firstStep = 0;
    Index stepsPerColumn = 1;
    int columns = 0;
    /// Each cell is the character '0' plus its level, row by row.
    std::string cells;
    SHARDSCOPE_FIELDS(layers, firstStep, stepsPerColumn, columns, cells)

    int levelAt(Index row, Index column) const { return cells[static_cast<std::size_t>(row * columns + column)] - '0'; }
};

struct LayerSuspect {
    std::string layer;
    /// The change is a multiple of what is usual. It is infinite for a NaN or an infinity.
    double change = 0;
    /// This says in a few words what changed, and against what.
    std::string evidence;
    /// An alert has traced the trouble to this layer.
    bool isOrigin = false;
    SHARDSCOPE_FIELDS(layer, change, evidence, isOrigin)
};

/// What happened at one step.
struct Incident {
    Index step = 0;
    /// The most suspect comes first.
    std::vector<LayerSuspect> layers;
    /// These are the last good checkpoint before the step, and the first from it on.
    std::optional<RunCheckpoint> before;
    std::optional<RunCheckpoint> after;
    /// These are the alerts at that step, and what the doctor has found in the checkpoint after it.
    std::vector<Finding> findings;
    SHARDSCOPE_FIELDS(step, layers, before, after, findings)
};

struct HealthReply {
    Verdict verdict;
    /// A folder of checkpoints has neither a status nor a loss.
    std::optional<RunStatus> status;
    Curve loss;
    Index lastStep = 0;
    HealthMap map;
    std::vector<RunCheckpoint> checkpoints;
    /// This many of them have not been examined.
    int unexamined = 0;
    /// These are the run's alerts, and the doctor's warnings and errors at their checkpoints' steps.
    std::vector<Alert> alerts;
    std::optional<Incident> incident;
    SHARDSCOPE_FIELDS(verdict, status, loss, lastStep, map, checkpoints, unexamined, alerts, incident)
};

struct HealthRequest {
    static constexpr std::string_view operation = "health";
    using Reply = HealthReply;
    /// If no run is named, the request is about the folder of checkpoints.
    std::string run;
    std::string series;
    StepWindow window;
    /// The incident is at the alert or the highest loss within `reach` of this step. Without one, it is the verdict's.
    std::optional<Index> step;
    Index reach = 0;
    /// This has every value of every checkpoint read. Otherwise that happens only if they are small.
    bool examine = false;
    SHARDSCOPE_FIELDS(run, series, window, step, reach, examine)
};

struct WorstElementReply {
    std::string tensor;
    std::string role;
    std::optional<Index> element;
    bool isFinite = true;
    /// This pattern selects the layer's tensors in an edit.
    std::string pattern;
    SHARDSCOPE_FIELDS(tensor, role, element, isFinite, pattern)
};

/// Finds a layer's first NaN or infinity, or else the element that has moved most since the baseline, or the largest.
struct WorstElementRequest {
    static constexpr std::string_view operation = "worst_element";
    using Reply = WorstElementReply;
    CheckpointRef checkpoint;
    std::optional<CheckpointRef> baseline;
    /// This may also name one tensor.
    std::string layer;
    /// An empty role means the weights, unless a moment is not finite.
    std::string role;
    SHARDSCOPE_FIELDS(checkpoint, baseline, layer, role)
};

struct LayerDistribution {
    std::string path;
    std::optional<Index> step;
    /// These are the totals of the layer's moments and update, each with its `logHistogram`.
    std::vector<QuantityStatistics> quantities;
    SHARDSCOPE_FIELDS(path, step, quantities)
};

struct DistributionsReply {
    /// The oldest comes first. Those that cannot be read, or lack the layer's moments, are left out.
    std::vector<LayerDistribution> steps;
    SHARDSCOPE_FIELDS(steps)
};

/// Reads one layer of a checkpoint, and of at most 11 others spread over its series.
struct DistributionsRequest {
    static constexpr std::string_view operation = "distributions";
    using Reply = DistributionsReply;
    CheckpointRef checkpoint;
    std::string series;
    std::string layer;
    SHARDSCOPE_FIELDS(checkpoint, series, layer)
};

struct RankTimeline {
    int rank = 0;
    /// Each step has the seconds of each phase.
    std::vector<std::vector<double>> steps;
    /// These are the mean seconds that it waits in a step, and the number of steps at which the others waited for it.
    double waiting = 0;
    Index timesLast = 0;
    SHARDSCOPE_FIELDS(rank, steps, waiting, timesLast)
};

struct TimelineReply {
    Verdict verdict;
    /// The phases are in the order in which they are drawn. One of them is "waiting".
    std::vector<std::string> phases;
    /// These are the last steps that all ranks have reported.
    std::vector<Index> steps;
    /// At each of them, the others waited for this rank.
    std::vector<int> lastRanks;
    /// Of more than 64 ranks, those that wait least are listed.
    std::vector<RankTimeline> ranks;
    std::optional<int> straggler;
    /// A script's waiting is not measured, but inferred from the differences between its ranks.
    bool isInferred = false;
    bool running = false;
    SHARDSCOPE_FIELDS(verdict, phases, steps, lastRanks, ranks, straggler, isInferred, running)
};

struct TimelineRequest {
    static constexpr std::string_view operation = "timeline";
    using Reply = TimelineReply;
    std::string run;
    SHARDSCOPE_FIELDS(run)
};

struct RunRow {
    /// The name is the run's path within the folder.
    std::string name;
    /// The status comes from the ends of the files, and so has no alerts.
    RunStatus status;
    /// These are the values of RunsReply::keys, with null where the run has none.
    std::vector<Json> values;
    /// This says why the run cannot be read.
    std::string error;
    SHARDSCOPE_FIELDS(name, status, values, error)
};

struct RunsReply {
    std::string folder;
    /// These keys of the runs' configs differ between them.
    std::vector<std::string> keys;
    /// The runs are in natural order.
    std::vector<RunRow> runs;
    SHARDSCOPE_FIELDS(folder, keys, runs)
};

struct RunsRequest {
    static constexpr std::string_view operation = "runs";
    using Reply = RunsReply;
    std::string folder;
    SHARDSCOPE_FIELDS(folder)
};

} // namespace shardscope
