#pragma once

// A rank reports each event as one line of JSON. Step n is the nth optimizer step, counted from 1.

#include "engine/support/arithmetic.h"
#include "engine/support/finding.h"

#include <variant>

namespace shardscope {

inline constexpr int eventVersion = 1;

/// Every rank writes this once its state is initialised or loaded.
struct StartEvent {
    static constexpr std::string_view type = "start";
    /// This many steps are already done: 0, or those of the checkpoint that it resumed.
    Index step = 0;
    /// The device reads like "cpu" or "cuda:1 (NVIDIA H100)".
    std::string device;
    /// The per-tensor lists of this rank's later records follow this order. A watched script lists its layers.
    std::vector<std::string> tensors;
    std::vector<Index> elements;
    SHARDSCOPE_FIELDS(step, device, tensors, elements)
};

/// Every rank writes this after every step.
struct StepEvent {
    static constexpr std::string_view type = "step";
    Index step = 0;
    /// The loss is the mean cross-entropy over all ranks' batches, without the balancing loss. Only rank 0's is read.
    /// A watched script gives the loss of its own batch, if it has one.
    std::optional<double> loss;
    double lr = 0;
    /// The norm is taken before clipping.
    std::optional<double> gradNorm;
    std::optional<double> lossScale;
    /// fp16 overflowed and the update was skipped.
    bool skipped = false;
    /// The step exchanged compressed values, or nothing.
    bool compressed = false;
    /// The next three divide the step's total time. Waiting is time spent on a slower rank.
    double seconds = 0;
    double compute = 0;
    double communication = 0;
    double waiting = 0;
    /// These are this rank's totals since step 0, across resumes.
    Index bytesSent = 0;
    Index diagnosticBytes = 0;
    /// A watched script divides the step's time into these four instead. Data is all that lies outside the others.
    std::optional<double> data;
    std::optional<double> forward;
    std::optional<double> backward;
    std::optional<double> optimizer;
    /// It also counts what the step trained on: its own batches, times the data-parallel ranks.
    std::optional<Index> samples;
    std::optional<Index> tokens;
    SHARDSCOPE_FIELDS(step, loss, lr, gradNorm, lossScale, skipped, compressed, seconds, compute, communication,
                      waiting, bytesSent, diagnosticBytes, data, forward, backward, optimizer, samples, tokens)
};

/// A watched script writes what the user logs. Only rank 0's are read.
struct ScalarsEvent {
    static constexpr std::string_view type = "scalars";
    Index step = 0;
    std::vector<std::string> names;
    std::vector<double> values;
    SHARDSCOPE_FIELDS(step, names, values)
};

/// A rank of a watched script writes this on sampled steps, about its own shard of each layer. Every list has an entry
/// for each of `layers`, or is empty if the rank cannot measure it. A LayerSample says what the sums are of.
struct LayersEvent {
    static constexpr std::string_view type = "layers";
    Index step = 0;
    std::vector<std::string> layers;
    /// These count the elements of the whole layer, and of this shard.
    std::vector<Index> totals;
    std::vector<Index> elements;
    std::vector<double> weightSquares;
    std::vector<double> gradientSquares;
    std::vector<double> updateSquares;
    /// This sums the squares of exp_avg / (sqrt(exp_avg_sq) + eps), of which `activeElements` are not zero.
    std::vector<double> directionSquares;
    std::vector<Index> activeElements;
    /// A layer without the moment has a minimum above its maximum.
    std::vector<double> expAvgMin;
    std::vector<double> expAvgMax;
    std::vector<double> expAvgSqMin;
    std::vector<double> expAvgSqMax;
    std::vector<Index> nonFiniteWeights;
    std::vector<Index> nonFiniteGradients;
    std::vector<Index> nonFiniteMoments;
    SHARDSCOPE_FIELDS(step, layers, totals, elements, weightSquares, gradientSquares, updateSquares, directionSquares,
                      activeElements, expAvgMin, expAvgMax, expAvgSqMin, expAvgSqMax, nonFiniteWeights,
                      nonFiniteGradients, nonFiniteMoments)
};

SHARDSCOPE_ENUM(Probe, Output, Gradient);

/// A rank of a watched script measures each layer's output and gradient at every step, and writes this if one has
/// jumped or turned non-finite. It names the layer that the others follow from.
struct AnomalyEvent {
    static constexpr std::string_view type = "anomaly";
    Index step = 0;
    Probe probe = Probe::Output;
    std::string layer;
    /// The layer has this place in the model's order.
    int place = 0;
    /// The norm is this many times its recent peak. The ratio is not finite if the norm is not.
    double ratio = 0;
    SHARDSCOPE_FIELDS(step, probe, layer, place, ratio)
};

/// Rank 0 writes this.
struct ValidationEvent {
    static constexpr std::string_view type = "validation";
    Index step = 0;
    double loss = 0;
    SHARDSCOPE_FIELDS(step, loss)
};

struct PhaseMemory {
    /// The phase is "forward", "backward", "step" or "save".
    std::string phase;
    /// This is the peak of live tensor bytes, activations included.
    Index bytes = 0;
    SHARDSCOPE_FIELDS(phase, bytes)
};

/// Every rank writes this on the first step and on diagnostic steps. All sizes are in bytes.
struct MemoryEvent {
    static constexpr std::string_view type = "memory";
    Index step = 0;
    // The next four are what the engine's own tensors take at their peak.
    Index weights = 0;
    Index gradients = 0;
    /// This counts masters and moments.
    Index optimizer = 0;
    /// This counts buckets, gathered layers and compression errors.
    Index buffers = 0;
    std::vector<PhaseMemory> phases;
    Index resident = 0;
    /// The GPU's allocator handed out this much at its peak.
    std::optional<Index> device;
    SHARDSCOPE_FIELDS(step, weights, gradients, optimizer, buffers, phases, resident, device)
};

/// Every rank writes this on diagnostic steps that compress. Lists have one entry for each of StartEvent::tensors.
struct CompressionEvent {
    static constexpr std::string_view type = "compression";
    Index step = 0;
    /// These are Euclidean norms of the error that this rank keeps after the step, as a worker and as a server.
    std::vector<float> workerError;
    std::vector<float> serverError;
    /// The relative error is workerError over this norm of what the worker compressed, old error included.
    std::vector<float> norm;
    /// This compares the true and the compressed average, on a fixed subsample. Only rank 0's is read.
    std::optional<double> cosine;
    SHARDSCOPE_FIELDS(step, workerError, serverError, norm, cosine)
};

/// Rank 0 writes this on diagnostic steps while a 1-bit optimizer still updates the variance.
struct VarianceEvent {
    static constexpr std::string_view type = "variance";
    Index step = 0;
    /// The norm sums all of exp_avg_sq. The 1-bit Adam paper freezes the variance once it settles.
    double norm = 0;
    SHARDSCOPE_FIELDS(step, norm)
};

/// Rank 0 writes this when the variance freezes, and again after resuming a frozen run.
struct FreezeEvent {
    static constexpr std::string_view type = "freeze";
    /// This step was the last to update the variance.
    Index step = 0;
    /// Each of StartEvent::tensors has this many masked elements.
    std::vector<Index> masked;
    SHARDSCOPE_FIELDS(step, masked)
};

/// Rank 0 writes this on diagnostic steps.
struct ExpertEvent {
    static constexpr std::string_view type = "experts";
    Index step = 0;
    /// Each mixture layer lists the tokens that all ranks routed to each expert.
    std::vector<std::vector<Index>> tokens;
    double balancingLoss = 0;
    SHARDSCOPE_FIELDS(step, tokens, balancingLoss)
};

/// Rank 0 writes this once a checkpoint is whole and has its final name. In a watched script, every rank does.
struct CheckpointEvent {
    static constexpr std::string_view type = "checkpoint";
    Index step = 0;
    /// The tag names its folder in RUN/checkpoints. A watched script gives an absolute path, if it knows one.
    std::string tag;
    double seconds = 0;
    /// Training stood still for this part of `seconds`.
    double pauseSeconds = 0;
    SHARDSCOPE_FIELDS(step, tag, seconds, pauseSeconds)
};

struct LogEvent {
    static constexpr std::string_view type = "log";
    Index step = 0;
    Severity severity = Severity::Note;
    std::string message;
    SHARDSCOPE_FIELDS(step, severity, message)
};

/// Stopped is for a request, a signal or `until`.
SHARDSCOPE_ENUM(RunState, Running, Finished, Stopped, Failed);

/// Every rank writes this last. A rank that fails writes it before it aborts the others.
struct EndEvent {
    static constexpr std::string_view type = "end";
    Index step = 0;
    RunState state = RunState::Finished;
    std::string message;
    SHARDSCOPE_FIELDS(step, state, message)
};

using EventBody =
    std::variant<StartEvent, StepEvent, ValidationEvent, MemoryEvent, CompressionEvent, VarianceEvent, FreezeEvent,
                 ExpertEvent, CheckpointEvent, LogEvent, EndEvent, ScalarsEvent, LayersEvent, AnomalyEvent>;

struct Event {
    int attempt = 1;
    /// The time counts seconds since 1970.
    double time = 0;
    EventBody body;
};

double secondsSinceEpoch();

/// Returns one line, with its line break.
std::string formatEvent(const Event& event);

struct ParsedEvents {
    std::vector<Event> events;
    /// This reaches to the last line break. The rest is a record that is torn, or still being written.
    Index consumedBytes = 0;
    /// These count the complete lines that are no valid record, and describe the first. Unknown types are just skipped.
    Index damagedLines = 0;
    std::string firstDamage;
};

/// Takes any bytes, and does not throw on what they hold.
ParsedEvents parseEvents(std::string_view bytes);

} // namespace shardscope
