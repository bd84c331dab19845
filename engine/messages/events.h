#pragma once

// What a rank reports, as one line of JSON a record. Step n is the nth optimizer step, counted from 1.

#include "engine/support/arithmetic.h"
#include "engine/support/finding.h"

#include <variant>

namespace shardscope {

inline constexpr int eventVersion = 1;

/// Every rank, once its state is initialised or loaded.
struct StartEvent {
    static constexpr std::string_view type = "start";
    /// Steps already done: 0, or those of the checkpoint that it resumed.
    Index step = 0;
    /// "cpu", "cuda:1 (NVIDIA H100)".
    std::string device;
    /// What the per-tensor lists of this rank's later records refer to.
    std::vector<std::string> tensors;
    std::vector<Index> elements;
    SHARDSCOPE_FIELDS(step, device, tensors, elements)
};

/// Every rank, after every step.
struct StepEvent {
    static constexpr std::string_view type = "step";
    Index step = 0;
    /// Mean cross-entropy of the whole batch, over all ranks, without the balancing loss. Only rank 0's is read.
    double loss = 0;
    double lr = 0;
    /// Before clipping.
    std::optional<double> gradNorm;
    std::optional<double> lossScale;
    /// fp16 overflowed and the update was skipped.
    bool skipped = false;
    /// The step exchanged compressed values, or nothing.
    bool compressed = false;
    /// The whole step, which the next three divide. Waiting is for a slower rank.
    double seconds = 0;
    double compute = 0;
    double communication = 0;
    double waiting = 0;
    /// This rank's totals since step 0, across resumes.
    Index bytesSent = 0;
    Index diagnosticBytes = 0;
    SHARDSCOPE_FIELDS(step, loss, lr, gradNorm, lossScale, skipped, compressed, seconds, compute, communication,
                      waiting, bytesSent, diagnosticBytes)
};

/// Rank 0.
struct ValidationEvent {
    static constexpr std::string_view type = "validation";
    Index step = 0;
    double loss = 0;
    SHARDSCOPE_FIELDS(step, loss)
};

struct PhaseMemory {
    /// "forward", "backward", "step" or "save".
    std::string phase;
    /// The peak of live tensor bytes, activations included.
    Index bytes = 0;
    SHARDSCOPE_FIELDS(phase, bytes)
};

/// Every rank, on the first step and on diagnostic steps. Bytes.
struct MemoryEvent {
    static constexpr std::string_view type = "memory";
    Index step = 0;
    // What the engine's own tensors take at their peak.
    Index weights = 0;
    Index gradients = 0;
    /// Masters and moments.
    Index optimizer = 0;
    /// Buckets, gathered layers and compression errors.
    Index buffers = 0;
    std::vector<PhaseMemory> phases;
    /// Of the process.
    Index resident = 0;
    /// The peak that the GPU's allocator handed out.
    std::optional<Index> device;
    SHARDSCOPE_FIELDS(step, weights, gradients, optimizer, buffers, phases, resident, device)
};

/// Every rank, on diagnostic steps that compress. Lists have one entry for each of StartEvent::tensors.
struct CompressionEvent {
    static constexpr std::string_view type = "compression";
    Index step = 0;
    /// Euclidean norms of the error that this rank keeps after the step, as a worker and as the server of its chunk.
    std::vector<float> workerError;
    std::vector<float> serverError;
    /// The norm of what it compressed as a worker, old error included: relative error is workerError / norm.
    std::vector<float> norm;
    /// Between the true and the compressed average, on a fixed subsample. Only rank 0's is read.
    std::optional<double> cosine;
    SHARDSCOPE_FIELDS(step, workerError, serverError, norm, cosine)
};

/// Rank 0, on diagnostic steps while a 1-bit optimizer still updates the variance.
struct VarianceEvent {
    static constexpr std::string_view type = "variance";
    Index step = 0;
    /// The sum of all of exp_avg_sq, whose settling is the 1-bit Adam paper's test for freezing.
    double norm = 0;
    SHARDSCOPE_FIELDS(step, norm)
};

/// Rank 0, when the variance freezes, and again after resuming a frozen run.
struct FreezeEvent {
    static constexpr std::string_view type = "freeze";
    /// The last step that updated the variance.
    Index step = 0;
    /// Masked elements, for each of StartEvent::tensors.
    std::vector<Index> masked;
    SHARDSCOPE_FIELDS(step, masked)
};

/// Rank 0, on diagnostic steps.
struct ExpertEvent {
    static constexpr std::string_view type = "experts";
    Index step = 0;
    /// For each mixture layer, the tokens that all ranks routed to each expert.
    std::vector<std::vector<Index>> tokens;
    double balancingLoss = 0;
    SHARDSCOPE_FIELDS(step, tokens, balancingLoss)
};

/// Rank 0, once a checkpoint is whole and has its final name.
struct CheckpointEvent {
    static constexpr std::string_view type = "checkpoint";
    Index step = 0;
    /// Its folder in RUN/checkpoints.
    std::string tag;
    double seconds = 0;
    /// The part of them in which training stood still.
    double pauseSeconds = 0;
    SHARDSCOPE_FIELDS(step, tag, seconds, pauseSeconds)
};

/// Any rank.
struct LogEvent {
    static constexpr std::string_view type = "log";
    Index step = 0;
    Severity severity = Severity::Note;
    std::string message;
    SHARDSCOPE_FIELDS(step, severity, message)
};

/// Stopped is for a request, a signal or `until`.
SHARDSCOPE_ENUM(RunState, Running, Finished, Stopped, Failed);

/// Every rank, last. A rank that fails writes it before it aborts the others.
struct EndEvent {
    static constexpr std::string_view type = "end";
    Index step = 0;
    RunState state = RunState::Finished;
    /// Why it failed or stopped.
    std::string message;
    SHARDSCOPE_FIELDS(step, state, message)
};

using EventBody = std::variant<StartEvent, StepEvent, ValidationEvent, MemoryEvent, CompressionEvent, VarianceEvent,
                               FreezeEvent, ExpertEvent, CheckpointEvent, LogEvent, EndEvent>;

struct Event {
    int attempt = 1;
    /// Seconds since 1970.
    double time = 0;
    EventBody body;
};

double secondsSinceEpoch();

/// One line, with its line break.
std::string formatEvent(const Event& event);

struct ParsedEvents {
    std::vector<Event> events;
    /// Up to the last line break. The rest is a record that is torn, or still being written.
    Index consumedBytes = 0;
    /// Whole lines that are no valid record, and what is wrong with the first. Unknown types are just skipped.
    Index damagedLines = 0;
    std::string firstDamage;
};

/// Takes any bytes, and does not throw on what they hold.
ParsedEvents parseEvents(std::string_view bytes);

} // namespace shardscope
