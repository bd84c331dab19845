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
    /// The per-tensor lists of this rank's later records follow this order.
    std::vector<std::string> tensors;
    std::vector<Index> elements;
    SHARDSCOPE_FIELDS(step, device, tensors, elements)
};

/// Every rank writes this after every step.
struct StepEvent {
    static constexpr std::string_view type = "step";
    Index step = 0;
    /// The loss is the mean cross-entropy over all ranks' batches, without the balancing loss. Only rank 0's is read.
    double loss = 0;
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
    SHARDSCOPE_FIELDS(step, loss, lr, gradNorm, lossScale, skipped, compressed, seconds, compute, communication,
                      waiting, bytesSent, diagnosticBytes)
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

/// Rank 0 writes this once a checkpoint is whole and has its final name.
struct CheckpointEvent {
    static constexpr std::string_view type = "checkpoint";
    Index step = 0;
    /// The tag names its folder in RUN/checkpoints.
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

using EventBody = std::variant<StartEvent, StepEvent, ValidationEvent, MemoryEvent, CompressionEvent, VarianceEvent,
                               FreezeEvent, ExpertEvent, CheckpointEvent, LogEvent, EndEvent>;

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
