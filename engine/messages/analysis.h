#pragma once

// These requests and replies judge checkpoints: verify, latest, diff, statistics, values and doctor. Those for drawing
// one tensor are in tensor.h.

#include "engine/messages/checkpoint.h"

namespace shardscope {

/// A quantity is any role of a tensor, or one of these two, which are derived from its roles. JSON calls it a `signal`.
namespace quantity_name {
/// The update is exp_avg / (sqrt(exp_avg_sq) + eps), without bias correction or learning rate.
inline constexpr std::string_view update = "update";
inline constexpr std::string_view masterMinusWeight = "master_minus_weight";
} // namespace quantity_name

SHARDSCOPE_ENUM(Resumption, AsIs, AfterReshape, Impossible);

struct ResumeVerdict {
    Resumption verdict = Resumption::Impossible;
    std::string reason;
    /// This `shardscope reshape` command line would let the run resume.
    std::string command;
    /// The notes say what the run must be configured with, and what would be dropped.
    std::vector<std::string> notes;
    SHARDSCOPE_FIELDS(verdict, reason, command, notes)
};

struct VerifyReply {
    std::string path;
    std::string format;
    std::optional<Index> step;
    Topology topology;
    /// A checkpoint is whole if no finding is an error.
    bool whole = false;
    bool deep = false;
    Index fileCount = 0;
    Index tensorCount = 0;
    /// These count the work of a deep check.
    Index bytesRead = 0;
    Index checksumsChecked = 0;
    Index replicasCompared = 0;
    std::vector<Finding> findings;
    std::vector<std::string> unexamined;
    /// The verdict is present if the request described a run.
    std::optional<ResumeVerdict> resume;
    SHARDSCOPE_FIELDS(path, format, step, topology, whole, deep, fileCount, tensorCount, bytesRead, checksumsChecked,
                      replicasCompared, findings, unexamined, resume)
};

struct VerifyRequest {
    static constexpr std::string_view operation = "verify";
    using Reply = VerifyReply;
    CheckpointRef checkpoint;
    /// A deep check reads every byte: it checks the CRCs, compares replicas, and looks for NaN and Inf.
    bool deep = false;
    /// Any of these describes a run that wants to resume. The rest stays as in the checkpoint.
    std::string format;
    std::optional<int> dp;
    std::optional<int> tp;
    std::optional<int> pp;
    std::optional<int> ep;
    std::optional<int> zeroStage;
    SHARDSCOPE_FIELDS(checkpoint, deep, format, dp, tp, pp, ep, zeroStage)
};

struct CheckpointVerdict {
    std::string path;
    std::string format;
    std::optional<Index> step;
    Topology topology;
    Index storedBytes = 0;
    bool whole = false;
    /// A deep verdict has read every byte. Otherwise `whole` goes by the headers and a sample of the weights.
    bool deep = false;
    bool hasOptimizer = false;
    /// One line says why the checkpoint is not whole, or was passed over.
    std::string reason;
    std::vector<Finding> findings;
    SHARDSCOPE_FIELDS(path, format, step, topology, storedBytes, whole, deep, hasOptimizer, reason, findings)
};

struct LatestReply {
    /// This names the newest whole checkpoint, with optimizer state if any whole one has it. It may be empty.
    std::string path;
    std::optional<Index> step;
    /// The newest come first: those that were passed over, then the chosen one, then with `all` the older ones.
    std::vector<CheckpointVerdict> checkpoints;
    /// A note may say, for example, that the `latest` file names another checkpoint.
    std::vector<std::string> notes;
    SHARDSCOPE_FIELDS(path, step, checkpoints, notes)
};

struct LatestRequest {
    static constexpr std::string_view operation = "latest";
    using Reply = LatestReply;
    std::string folder;
    /// These hold the same save folder on other disks.
    std::vector<std::string> otherFolders;
    bool deep = false;
    bool all = false;
    SHARDSCOPE_FIELDS(folder, otherFolders, deep, all)
};

/// One tensor of a merged file, or a pair of them that cannot be compared.
struct TensorDifference {
    std::string name;
    /// "weight" stands for the most exact weights of each side.
    std::string role;
    /// This says why the values were not compared, such as different shapes. It is empty if they were.
    std::string mismatch;
    std::vector<Index> shape;
    /// These count the elements that are not equal, and those of them that exceed the tolerance.
    Index differing = 0;
    Index beyondTolerance = 0;
    /// These give the largest |a - b|, where it lies, and both values there. It is infinite if only one side is finite.
    double maxAbsolute = 0;
    std::vector<Index> maxAbsoluteAt;
    double a = 0;
    double b = 0;
    /// The relative difference is |a - b| / max(|a|, |b|).
    double maxRelative = 0;
    std::vector<Index> maxRelativeAt;
    SHARDSCOPE_FIELDS(name, role, mismatch, shape, differing, beyondTolerance, maxAbsolute, maxAbsoluteAt, a, b,
                      maxRelative, maxRelativeAt)
};

struct SettingDifference {
    /// The name is "step", a hyperparameter such as "lr", or a path into other state such as "sampler.seeds[2]".
    std::string name;
    /// The scope names the tensors of a hyperparameter's group, in words. It is empty for other state.
    std::string scope;
    /// A side that lacks the key has "<absent>".
    Json a;
    Json b;
    SHARDSCOPE_FIELDS(name, scope, a, b)
};

struct DiffReply {
    std::string a;
    std::string b;
    /// The checkpoints are equal within the tolerances, which gives exit status 0.
    bool equal = false;
    /// They are equal without any tolerance.
    bool identical = false;
    Index tensorsCompared = 0;
    Index elementsCompared = 0;
    /// The largest absolute difference comes first.
    std::vector<TensorDifference> differences;
    /// The names are those of a merged file, as in "optimizer.exp_avg.NAME".
    std::vector<std::string> onlyInA;
    std::vector<std::string> onlyInB;
    std::vector<SettingDifference> settings;
    /// These differences do not count: layout, precision, and state that one format cannot hold.
    std::vector<std::string> notes;
    /// These report the readers' warnings, and replicas that disagree within one side and so have no one value.
    std::vector<Finding> findings;
    SHARDSCOPE_FIELDS(a, b, equal, identical, tensorsCompared, elementsCompared, differences, onlyInA, onlyInB,
                      settings, notes, findings)
};

struct DiffRequest {
    static constexpr std::string_view operation = "diff";
    using Reply = DiffReply;
    CheckpointRef a;
    CheckpointRef b;
    /// Elements agree if |a - b| <= absolute + relative x |b|, as in torch.allclose.
    double absoluteTolerance = 0;
    double relativeTolerance = 0;
    /// This leaves out all but the model's own state dict.
    bool weightsOnly = false;
    SHARDSCOPE_FIELDS(a, b, absoluteTolerance, relativeTolerance, weightsOnly)
};

/// Range, mean and norms are those of the finite values, and 0 if there are none.
struct Summary {
    Index count = 0;
    Index zeros = 0;
    Index nans = 0;
    Index infinities = 0;
    double min = 0;
    double max = 0;
    double mean = 0;
    double norm = 0;
    double rms = 0;
    SHARDSCOPE_FIELDS(count, zeros, nans, infinities, min, max, mean, norm, rms)
};

/// Only finite values count. Bin i has edges[i] <= x < edges[i + 1], and the last bin includes its upper edge.
struct Histogram {
    std::vector<double> edges;
    std::vector<Index> counts;
    SHARDSCOPE_FIELDS(edges, counts)
};

struct RankSummary {
    int rank = 0;
    Summary summary;
    SHARDSCOPE_FIELDS(rank, summary)
};

struct QuantityStatistics {
    /// A total over all tensors has no name.
    std::string tensor;
    std::string signal;
    Summary summary;
    /// These are flat positions in the tensor.
    std::optional<Index> minAt;
    std::optional<Index> maxAt;
    std::optional<Index> firstNonFiniteAt;
    /// Its bins have equal width.
    Histogram histogram;
    /// This counts the magnitudes of the values that are not zero, with edges that are evenly spaced on a log axis.
    Histogram logHistogram;
    /// An element counts for the rank whose file holds it in the first replica.
    std::vector<RankSummary> ranks;
    /// The error says why there are no figures, such as a missing shard.
    std::string error;
    SHARDSCOPE_FIELDS(tensor, signal, summary, minAt, maxAt, firstNonFiniteAt, histogram, logHistogram, ranks, error)
};

struct StatisticsReply {
    /// The tensors keep the checkpoint's order.
    std::vector<QuantityStatistics> tensors;
    /// Each quantity has one total over all those tensors.
    std::vector<QuantityStatistics> totals;
    /// These give the checkpoint that was read, and its reader's warnings.
    std::string path;
    std::vector<Finding> findings;
    SHARDSCOPE_FIELDS(tensors, totals, path, findings)
};

struct StatisticsRequest {
    static constexpr std::string_view operation = "statistics";
    using Reply = StatisticsReply;
    CheckpointRef checkpoint;
    /// Each is a name, or else a pattern with * and ?. An empty list selects all tensors.
    std::vector<std::string> tensors;
    /// An empty list selects each tensor's roles and its update. Tensors that lack a quantity are left out of it.
    std::vector<std::string> signalNames;
    /// A histogram has at most this many bins, and 0 asks for none.
    int bins = 0;
    bool perRank = false;
    /// Each quantity of this checkpoint is subtracted before measuring. Tensors that it lacks get an error.
    std::optional<CheckpointRef> baseline;
    SHARDSCOPE_FIELDS(checkpoint, tensors, signalNames, bins, perRank, baseline)
};

struct ValuesReply {
    std::string tensor;
    std::string signal;
    std::string dtype;
    std::vector<Index> shape;
    /// The offset and the size give the box that was read.
    std::vector<Index> offset;
    std::vector<Index> size;
    /// The values are in row-major order. Integers are exact.
    std::vector<Json> values;
    /// These give the checkpoint that was read, and its reader's warnings.
    std::string path;
    std::vector<Finding> findings;
    SHARDSCOPE_FIELDS(tensor, signal, dtype, shape, offset, size, values, path, findings)
};

struct ValuesRequest {
    static constexpr std::string_view operation = "values";
    using Reply = ValuesReply;
    CheckpointRef checkpoint;
    std::string tensor;
    /// An empty name selects the most exact weights.
    std::string signal;
    /// The slice is written as in Python, without steps: "3, 0:8" or "-1". An empty one selects a corner.
    std::string slice;
    std::optional<Index> replica;
    SHARDSCOPE_FIELDS(checkpoint, tensor, signal, slice, replica)
};

/// A layer is the tensors whose names agree up to their first number ("h.3"), or else up to their last dot.
struct LayerStatistics {
    std::string layer;
    /// A click on the layer leads to this tensor, its largest.
    std::string tensor;
    Index tensors = 0;
    Index elements = 0;
    Index nonFinite = 0;
    /// A figure is absent where the layer lacks the quantity.
    std::optional<double> weightRms;
    std::optional<double> weightMax;
    std::optional<double> expAvgRms;
    std::optional<double> expAvgSqMean;
    std::optional<double> updateRms;
    std::optional<double> updateMax;
    /// This share of the elements has zero variance, and so never got a gradient.
    std::optional<double> untouched;
    SHARDSCOPE_FIELDS(layer, tensor, tensors, elements, nonFinite, weightRms, weightMax, expAvgRms, expAvgSqMean,
                      updateRms, updateMax, untouched)
};

struct CheckpointHealth {
    std::string path;
    std::optional<Index> step;
    /// A checkpoint is healthy if no finding is an error.
    bool healthy = false;
    /// The most severe come first.
    std::vector<Finding> findings;
    /// The layers are in the model's order.
    std::vector<LayerStatistics> layers;
    SHARDSCOPE_FIELDS(path, step, healthy, findings, layers)
};

struct LayerChange {
    std::string layer;
    std::string tensor;
    /// The change is norm(after - before) / norm(before).
    std::optional<double> weights;
    std::optional<double> expAvg;
    std::optional<double> expAvgSq;
    /// The ratio is the update's RMS after, divided by that before.
    std::optional<double> updateRatio;
    /// The score is the most unusual of these changes, as a multiple of the median layer's.
    double score = 0;
    SHARDSCOPE_FIELDS(layer, tensor, weights, expAvg, expAvgSq, updateRatio, score)
};

struct SeriesInterval {
    /// Both index DoctorReply::checkpoints.
    Index from = 0;
    Index to = 0;
    /// The highest score comes first.
    std::vector<LayerChange> layers;
    SHARDSCOPE_FIELDS(from, to, layers)
};

struct DoctorReply {
    bool healthy = false;
    /// The oldest comes first.
    std::vector<CheckpointHealth> checkpoints;
    /// Each interval lies between neighbours that can be read.
    std::vector<SeriesInterval> intervals;
    /// This is the checkpoint before the first unhealthy one, if there is such a one, or the last if all are healthy.
    std::string lastHealthyPath;
    std::optional<Index> lastHealthyStep;
    SHARDSCOPE_FIELDS(healthy, checkpoints, intervals, lastHealthyPath, lastHealthyStep)
};

struct DoctorRequest {
    static constexpr std::string_view operation = "doctor";
    using Reply = DoctorReply;
    /// A folder of several checkpoints stands for all of them.
    std::vector<CheckpointRef> checkpoints;
    SHARDSCOPE_FIELDS(checkpoints)
};

struct RepairReply {
    /// This is the checkpoint with the fixes as its edits.
    CheckpointRef repaired;
    /// The edits fix these findings, and leave these errors.
    std::vector<Finding> fixed;
    std::vector<Finding> remaining;
    SHARDSCOPE_FIELDS(repaired, fixed, remaining)
};

/// Works out the edits that repair a checkpoint, and writes nothing.
struct RepairRequest {
    static constexpr std::string_view operation = "repair";
    using Reply = RepairReply;
    CheckpointRef checkpoint;
    /// This earlier checkpoint supplies what the files do not prove.
    std::string from;
    SHARDSCOPE_FIELDS(checkpoint, from)
};

} // namespace shardscope
