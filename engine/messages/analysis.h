#pragma once

// Requests and replies for judging checkpoints: verify, latest, diff, statistics, values and doctor.
// Those for drawing one tensor are in tensor.h.

#include "engine/messages/checkpoint.h"

namespace shardscope {

/// Signals are what can be read as numbers: any role of a tensor, and these two, which are derived from its roles.
namespace quantity_name {
/// exp_avg / (sqrt(exp_avg_sq) + eps), without bias correction or learning rate.
inline constexpr std::string_view update = "update";
inline constexpr std::string_view masterMinusWeight = "master_minus_weight";
} // namespace quantity_name

SHARDSCOPE_ENUM(Resumption, AsIs, AfterReshape, Impossible);

struct ResumeVerdict {
    Resumption verdict = Resumption::Impossible;
    std::string reason;
    /// The `shardscope reshape` command line that would make it possible.
    std::string command;
    /// What the job must be configured with, and what it would lose.
    std::vector<std::string> notes;
    SHARDSCOPE_FIELDS(verdict, reason, command, notes)
};

struct VerifyReply {
    std::string path;
    std::string format;
    std::optional<Index> step;
    Topology topology;
    /// No finding is an error.
    bool whole = false;
    bool deep = false;
    Index fileCount = 0;
    Index tensorCount = 0;
    /// By a deep check.
    Index bytesRead = 0;
    Index checksumsChecked = 0;
    Index replicasCompared = 0;
    std::vector<Finding> findings;
    /// What was not examined, in words.
    std::vector<std::string> unexamined;
    /// If the request described a job.
    std::optional<ResumeVerdict> resume;
    SHARDSCOPE_FIELDS(path, format, step, topology, whole, deep, fileCount, tensorCount, bytesRead, checksumsChecked,
                      replicasCompared, findings, unexamined, resume)
};

struct VerifyRequest {
    static constexpr std::string_view operation = "verify";
    using Reply = VerifyReply;
    CheckpointRef checkpoint;
    /// Also read every byte: check the CRCs, compare replicas, and look for NaN and Inf.
    bool deep = false;
    /// A job that wants to resume, if any of these is given. The rest stays as in the checkpoint.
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
    /// Every byte was read. Otherwise `whole` goes by the headers and a sample of the weights.
    bool deep = false;
    bool hasOptimizer = false;
    /// Why it is not whole or was passed over, in one line.
    std::string reason;
    std::vector<Finding> findings;
    SHARDSCOPE_FIELDS(path, format, step, topology, storedBytes, whole, deep, hasOptimizer, reason, findings)
};

struct LatestReply {
    /// The newest whole checkpoint, with optimizer state if any whole one has it. Empty if there is none.
    std::string path;
    std::optional<Index> step;
    /// Newest first: those that were passed over, then the chosen one, then with `all` the older ones.
    std::vector<CheckpointVerdict> checkpoints;
    /// Such as a `latest` file that names another checkpoint.
    std::vector<std::string> notes;
    SHARDSCOPE_FIELDS(path, step, checkpoints, notes)
};

struct LatestRequest {
    static constexpr std::string_view operation = "latest";
    using Reply = LatestReply;
    std::string folder;
    /// The same save folder on other disks.
    std::vector<std::string> otherFolders;
    bool deep = false;
    /// Give a verdict on every checkpoint.
    bool all = false;
    SHARDSCOPE_FIELDS(folder, otherFolders, deep, all)
};

/// One tensor of a merged file, or a pair of them that cannot be compared.
struct TensorDifference {
    std::string name;
    /// "weight" stands for the most exact weights of each side.
    std::string role;
    /// Why the values were not compared, such as different shapes; otherwise empty.
    std::string mismatch;
    std::vector<Index> shape;
    /// Elements that are not equal, and those of them that exceed the tolerance.
    Index differing = 0;
    Index beyondTolerance = 0;
    /// |a - b|, where it lies, and both values there. Infinite where only one side is finite.
    double maxAbsolute = 0;
    std::vector<Index> maxAbsoluteAt;
    double a = 0;
    double b = 0;
    /// |a - b| / max(|a|, |b|).
    double maxRelative = 0;
    std::vector<Index> maxRelativeAt;
    SHARDSCOPE_FIELDS(name, role, mismatch, shape, differing, beyondTolerance, maxAbsolute, maxAbsoluteAt, a, b,
                      maxRelative, maxRelativeAt)
};

struct SettingDifference {
    /// "step", a hyperparameter such as "lr", or a path into other state such as "sampler.seeds[2]".
    std::string name;
    /// The tensors whose group it belongs to, in words; empty for other state.
    std::string scope;
    /// "<absent>" where a side lacks the key.
    Json a;
    Json b;
    SHARDSCOPE_FIELDS(name, scope, a, b)
};

struct DiffReply {
    std::string a;
    std::string b;
    /// Within the tolerances, which gives exit status 0.
    bool equal = false;
    /// Equal without any tolerance.
    bool identical = false;
    Index tensorsCompared = 0;
    Index elementsCompared = 0;
    /// The largest absolute difference first.
    std::vector<TensorDifference> differences;
    /// Named as in a merged file: "optimizer.exp_avg.NAME".
    std::vector<std::string> onlyInA;
    std::vector<std::string> onlyInB;
    std::vector<SettingDifference> settings;
    /// Differences that do not count: layout, precision, state that one format cannot hold.
    std::vector<std::string> notes;
    /// Replicas that disagree within one side, which then has no one value to compare; and the readers' warnings.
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
    /// Leave out all but the model's own state dict.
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

/// Of the finite values. Bin i counts edges[i] <= x < edges[i + 1]; the last bin includes its upper edge.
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
    /// Empty in a total over all tensors.
    std::string tensor;
    std::string signal;
    Summary summary;
    /// Flat positions in the tensor.
    std::optional<Index> minAt;
    std::optional<Index> maxAt;
    std::optional<Index> firstNonFiniteAt;
    /// Bins of equal width over the values.
    Histogram histogram;
    /// Over the magnitudes of the values that are not zero, with edges that are evenly spaced on a log axis.
    Histogram logHistogram;
    /// By the rank whose file holds the elements of the first replica.
    std::vector<RankSummary> ranks;
    /// Why there are no figures, such as a missing shard; otherwise empty.
    std::string error;
    SHARDSCOPE_FIELDS(tensor, signal, summary, minAt, maxAt, firstNonFiniteAt, histogram, logHistogram, ranks, error)
};

struct StatisticsReply {
    /// In the checkpoint's order of tensors.
    std::vector<QuantityStatistics> tensors;
    /// One for each signal, over all those tensors.
    std::vector<QuantityStatistics> totals;
    /// The checkpoint that was read, and its reader's warnings.
    std::string path;
    std::vector<Finding> findings;
    SHARDSCOPE_FIELDS(tensors, totals, path, findings)
};

struct StatisticsRequest {
    static constexpr std::string_view operation = "statistics";
    using Reply = StatisticsReply;
    CheckpointRef checkpoint;
    /// Names, or else patterns with * and ?. Empty for all.
    std::vector<std::string> tensors;
    /// Empty for each tensor's roles and its update. Tensors that lack a signal are left out of it.
    std::vector<std::string> signalNames;
    /// The most bins that a histogram may have; 0 for no histograms.
    int bins = 0;
    bool perRank = false;
    /// Measure each signal minus the same signal of this checkpoint. Tensors that it lacks get an error.
    std::optional<CheckpointRef> baseline;
    SHARDSCOPE_FIELDS(checkpoint, tensors, signalNames, bins, perRank, baseline)
};

struct ValuesReply {
    std::string tensor;
    std::string signal;
    std::string dtype;
    std::vector<Index> shape;
    /// The box that was read.
    std::vector<Index> offset;
    std::vector<Index> size;
    /// Row-major. Integers are exact.
    std::vector<Json> values;
    /// The checkpoint that was read, and its reader's warnings.
    std::string path;
    std::vector<Finding> findings;
    SHARDSCOPE_FIELDS(tensor, signal, dtype, shape, offset, size, values, path, findings)
};

struct ValuesRequest {
    static constexpr std::string_view operation = "values";
    using Reply = ValuesReply;
    CheckpointRef checkpoint;
    std::string tensor;
    /// Empty for the most exact weights.
    std::string signal;
    /// As in Python, without steps: "3, 0:8" or "-1". Empty for a corner of the tensor.
    std::string slice;
    std::optional<Index> replica;
    SHARDSCOPE_FIELDS(checkpoint, tensor, signal, slice, replica)
};

/// A layer is the tensors whose names agree up to their first number ("h.3"), or else up to their last dot.
struct LayerStatistics {
    std::string layer;
    /// Its largest tensor, for a click to land on.
    std::string tensor;
    Index tensors = 0;
    Index elements = 0;
    Index nonFinite = 0;
    /// Absent where the layer lacks the signal.
    std::optional<double> weightRms;
    std::optional<double> weightMax;
    std::optional<double> expAvgRms;
    std::optional<double> expAvgSqMean;
    std::optional<double> updateRms;
    std::optional<double> updateMax;
    /// The share of elements whose variance is zero: those that never got a gradient.
    std::optional<double> untouched;
    SHARDSCOPE_FIELDS(layer, tensor, tensors, elements, nonFinite, weightRms, weightMax, expAvgRms, expAvgSqMean,
                      updateRms, updateMax, untouched)
};

struct CheckpointHealth {
    std::string path;
    std::optional<Index> step;
    /// No finding is an error.
    bool healthy = false;
    /// The most severe first.
    std::vector<Finding> findings;
    /// In the model's order.
    std::vector<LayerStatistics> layers;
    SHARDSCOPE_FIELDS(path, step, healthy, findings, layers)
};

struct LayerChange {
    std::string layer;
    std::string tensor;
    /// norm(after - before) / norm(before).
    std::optional<double> weights;
    std::optional<double> expAvg;
    std::optional<double> expAvgSq;
    /// The update's RMS after, divided by that before.
    std::optional<double> updateRatio;
    /// How many times the median layer's change the most unusual of these is.
    double score = 0;
    SHARDSCOPE_FIELDS(layer, tensor, weights, expAvg, expAvgSq, updateRatio, score)
};

struct SeriesInterval {
    /// Indices into DoctorReply::checkpoints.
    Index from = 0;
    Index to = 0;
    /// The highest score first.
    std::vector<LayerChange> layers;
    SHARDSCOPE_FIELDS(from, to, layers)
};

struct DoctorReply {
    /// All of them are.
    bool healthy = false;
    /// Oldest first.
    std::vector<CheckpointHealth> checkpoints;
    /// Between neighbours that can be read.
    std::vector<SeriesInterval> intervals;
    /// The checkpoint before the first unhealthy one, or the last if all are healthy. Empty if the first is unhealthy.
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

} // namespace shardscope
