#pragma once

// Requests and replies for launching, steering and watching training runs.

#include "engine/messages/checkpoint.h"
#include "engine/messages/events.h"
#include "engine/messages/run_config.h"

namespace shardscope {

/// What to launch: the arguments of `shardscope train`.
struct RunSpec {
    std::string out;
    /// Files, then `text`, then `set`: later ones override earlier ones. A resumed run without any keeps its config.
    std::vector<std::string> configs;
    std::string text;
    /// "KEY.PATH=VALUE".
    std::vector<std::string> set;
    /// What paths in `text` and `set` are relative to; by default the working folder.
    std::string folder;
    std::optional<int> ranks;
    DeviceChoice device = DeviceChoice::Auto;
    std::optional<Index> until;
    /// A checkpoint, or empty for the newest whole one of the run.
    std::optional<std::string> resume;
    std::string hostfile;
    std::optional<SlurmOptions> slurm;
    SHARDSCOPE_FIELDS(out, configs, text, set, folder, ranks, device, until, resume, hostfile, slurm)
};

/// Bytes on the rank that holds most. The first four are as in a MemoryEvent.
struct MemoryPrediction {
    Index weights = 0;
    Index gradients = 0;
    Index optimizer = 0;
    Index buffers = 0;
    /// An estimate, for one micro-batch; it depends on the kernels that libtorch picks.
    Index activations = 0;
    /// The peaks of "forward", "backward" and "step".
    std::vector<PhaseMemory> phases;
    Index peak = 0;
    SHARDSCOPE_FIELDS(weights, gradients, optimizer, buffers, activations, phases, peak)
};

struct Prediction {
    int zeroStage = 0;
    Index parameters = 0;
    Index tokensPerStep = 0;
    MemoryPrediction memory;
    /// What one rank sends for gradients, momenta and weights; and the same once a 1-bit optimizer compresses.
    Index bytesPerStep = 0;
    std::optional<Index> compressedBytesPerStep;
    Index checkpointBytes = 0;
    SHARDSCOPE_FIELDS(zeroStage, parameters, tokensPerStep, memory, bytesPerStep, compressedBytesPerStep,
                      checkpointBytes)
};

struct RunPlan {
    /// No finding is an error.
    bool ready = false;
    /// The most severe first.
    std::vector<Finding> findings;
    std::string out;
    int ranks = 1;
    DeviceChoice device = DeviceChoice::Cpu;
    /// In one line: "GPT-2, AdamW, ZeRO-2, bf16".
    std::string description;
    Index firstStep = 0;
    Index lastStep = 0;
    std::string resume;
    /// Absent if the config has errors.
    std::optional<Prediction> prediction;
    /// The same config at each ZeRO stage that it could run at.
    std::vector<Prediction> stages;
    /// Merged, with absolute paths.
    Json config;
    /// The batch script, for a Slurm job.
    std::string script;
    SHARDSCOPE_FIELDS(ready, findings, out, ranks, device, description, firstStep, lastStep, resume, prediction, stages,
                      config, script)
};

/// Checks and predicts; writes nothing.
struct PlanRunRequest {
    static constexpr std::string_view operation = "plan_run";
    using Reply = RunPlan;
    RunSpec spec;
    SHARDSCOPE_FIELDS(spec)
};

/// Where a rank is, or was when the run ended.
struct RankStatus {
    int rank = 0;
    std::string host;
    int pid = 0;
    Index step = 0;
    /// As in a Heartbeat; empty if it has not started.
    std::string phase;
    /// The last that it entered, of how many, and whether it is still in it.
    std::string collective;
    Index collectives = 0;
    bool inCollective = false;
    /// It failed, died or held up the others.
    bool blamed = false;
    SHARDSCOPE_FIELDS(rank, host, pid, step, phase, collective, collectives, inCollective, blamed)
};

struct RunStatus {
    std::string path;
    RunState state = RunState::Running;
    /// Of a running run: "queued", "starting", "training" or "stopping".
    std::string activity;
    /// Why it stopped, failed or waits.
    std::string message;
    /// Another trainer writes this folder: it can be watched, not steered, and `state` is judged by its files' age.
    bool foreign = false;
    /// All steps are counts of samples, which is what DeepSpeed's own monitor records.
    bool countsSamples = false;
    std::string description;
    Index step = 0;
    /// 0 if it is not known.
    Index steps = 0;
    std::optional<double> loss;
    std::optional<double> valLoss;
    Index bytesSent = 0;
    std::optional<double> secondsPerStep;
    /// The newest that the run saved.
    std::string checkpoint;
    int attempt = 0;
    int ranks = 0;
    DeviceChoice device = DeviceChoice::Cpu;
    std::string slurmJob;
    std::vector<RankStatus> rankStatus;
    SHARDSCOPE_FIELDS(path, state, activity, message, foreign, countsSamples, description, step, steps, loss, valLoss,
                      bytesSent, secondsPerStep, checkpoint, attempt, ranks, device, slurmJob, rankStatus)
};

/// The run is a process of its own, which outlives the one that serves this.
struct StartRunRequest {
    static constexpr std::string_view operation = "start_run";
    using Reply = RunStatus;
    RunSpec spec;
    SHARDSCOPE_FIELDS(spec)
};

struct RunStatusRequest {
    static constexpr std::string_view operation = "run_status";
    using Reply = RunStatus;
    std::string run;
    SHARDSCOPE_FIELDS(run)
};

/// The ranks take Save and Stop; Kill, which saves nothing, is for their supervisor.
SHARDSCOPE_ENUM(RunRequest, Save, Stop, Kill);

struct SteerRunRequest {
    static constexpr std::string_view operation = "steer_run";
    using Reply = RunStatus;
    std::string run;
    RunRequest action = RunRequest::Save;
    /// Reply when it is done, not when it is asked for.
    bool wait = false;
    SHARDSCOPE_FIELDS(run, action, wait)
};

/// A series over the steps, cut into buckets. Each keeps its extremes, so that no spike is lost.
struct Curve {
    std::string name;
    /// Of each bucket that has a finite value: its middle step, and the mean, least and greatest of those values.
    std::vector<double> steps;
    std::vector<double> mean;
    /// Empty if no bucket holds more than one value.
    std::vector<double> low;
    std::vector<double> high;
    /// Of each bucket that has a NaN or an infinity: the step of its first.
    std::vector<Index> nonFinite;
    SHARDSCOPE_FIELDS(name, steps, mean, low, high, nonFinite)
};

/// What part of the step axis a plot shows, and how many buckets it has room for.
struct StepWindow {
    std::optional<Index> first;
    std::optional<Index> last;
    int buckets = 400;
    SHARDSCOPE_FIELDS(first, last, buckets)
};

struct RunCheckpoint {
    Index step = 0;
    std::string path;
    /// Why it is not whole; otherwise empty.
    std::string damage;
    SHARDSCOPE_FIELDS(step, path, damage)
};

struct RankUsage {
    int rank = 0;
    std::string device;
    /// Seconds, averaged over its last steps.
    double compute = 0;
    double communication = 0;
    double waiting = 0;
    std::optional<MemoryEvent> memory;
    SHARDSCOPE_FIELDS(rank, device, compute, communication, waiting, memory)
};

struct LogLine {
    double time = 0;
    Index step = 0;
    std::optional<int> rank;
    Severity severity = Severity::Note;
    std::string message;
    SHARDSCOPE_FIELDS(time, step, rank, severity, message)
};

struct RunReport {
    RunStatus status;
    std::vector<Curve> curves;
    std::vector<RunCheckpoint> checkpoints;
    /// The steps at which it was resumed.
    std::vector<Index> resumes;
    std::optional<Index> freezeStep;
    bool compresses = false;
    std::vector<RankUsage> ranks;
    std::optional<Prediction> prediction;
    std::optional<ExpertEvent> experts;
    /// The last 500 lines, oldest first, and the end of what mpirun and the ranks printed.
    std::vector<LogLine> log;
    std::string output;
    /// One object, with keys such as "optimizer.params.lr".
    Json settings;
    /// Starts it again where it last ran.
    RunSpec resume;
    SHARDSCOPE_FIELDS(status, curves, checkpoints, resumes, freezeStep, compresses, ranks, prediction, experts, log,
                      output, settings, resume)
};

struct RunReportRequest {
    static constexpr std::string_view operation = "run_report";
    using Reply = RunReport;
    std::string run;
    StepWindow window;
    SHARDSCOPE_FIELDS(run, window)
};

/// The compression error that is kept, relative to what was compressed; for a checkpoint, relative to the momentum.
struct ErrorMap {
    /// Tensors or layers, in the model's order.
    std::vector<std::string> rows;
    /// Steps, or a checkpoint's ranks. A column that stands for several steps has the greatest error of them.
    std::vector<Index> columns;
    /// Row by row.
    std::vector<float> values;
    bool byTensor = false;
    SHARDSCOPE_FIELDS(rows, columns, values, byTensor)
};

struct RankError {
    int rank = 0;
    /// Euclidean norms over all tensors. Absent if the checkpoint did not keep this rank's.
    std::optional<double> worker;
    std::optional<double> server;
    SHARDSCOPE_FIELDS(rank, worker, server)
};

struct MaskedTensor {
    std::string name;
    Index elements = 0;
    Index masked = 0;
    /// In a checkpoint: elements that are not masked although sqrt(v) <= eps.
    Index exposed = 0;
    SHARDSCOPE_FIELDS(name, elements, masked, exposed)
};

struct CompressionTraffic {
    /// One rank's bytes for a step without compression, and the mean of those with it.
    Index plainPerStep = 0;
    Index compressedPerStep = 0;
    Index saved = 0;
    /// How much longer the median compressed step computes than the median plain one.
    std::optional<double> extraSeconds;
    /// Bytes a second below which compression pays. Absent if it costs no time, or saves no bytes.
    std::optional<double> breakEvenSpeed;
    SHARDSCOPE_FIELDS(plainPerStep, compressedPerStep, saved, extraSeconds, breakEvenSpeed)
};

struct CompressionReport {
    /// Why there is nothing to show; otherwise empty.
    std::string absence;
    /// Absent for a checkpoint.
    std::optional<RunStatus> status;
    /// Where the variance froze, or is set to.
    std::optional<Index> freezeStep;
    bool frozen = false;
    ErrorMap map;
    /// Of a run: "cosine", "variance_change", "bytes_sent", "bytes_uncompressed", "loss", and "worker_error/R" and
    /// "server_error/R" for the first ranks.
    std::vector<Curve> curves;
    std::vector<RankError> ranks;
    /// From here on the variance changed by under 4% in its own time constant.
    std::optional<Index> settledStep;
    std::optional<Finding> advice;
    /// Those with masked or exposed elements, the most first.
    std::vector<MaskedTensor> masked;
    Index elements = 0;
    std::optional<CompressionTraffic> traffic;
    SHARDSCOPE_FIELDS(absence, status, freezeStep, frozen, map, curves, ranks, settledStep, advice, masked, elements,
                      traffic)
};

struct CompressionRequest {
    static constexpr std::string_view operation = "compression";
    using Reply = CompressionReport;
    /// A run, or if that is empty a checkpoint.
    std::string run;
    CheckpointRef checkpoint;
    StepWindow window;
    /// Whose errors the map of a run shows.
    int rank = 0;
    /// A row for each tensor, not for each layer; by default if there are few.
    std::optional<bool> byTensor;
    SHARDSCOPE_FIELDS(run, checkpoint, window, rank, byTensor)
};

struct ConfigText {
    /// A preset's title, or the file's absolute path.
    std::string name;
    std::string text;
    SHARDSCOPE_FIELDS(name, text)
};

struct RunPresetsReply {
    std::vector<ConfigText> presets;
    /// A folder for the next run that does not exist yet.
    std::string out;
    SHARDSCOPE_FIELDS(presets, out)
};

/// Also unpacks the example text that the presets train on, under ~/.local/share/shardscope.
struct RunPresetsRequest {
    static constexpr std::string_view operation = "run_presets";
    using Reply = RunPresetsReply;
    /// The present choice of `out`, which the next one goes beside.
    std::string beside;
    SHARDSCOPE_FIELDS(beside)
};

struct ConfigFileRequest {
    static constexpr std::string_view operation = "config_file";
    using Reply = ConfigText;
    std::string path;
    /// Writes this, if it is given, before reading.
    std::optional<std::string> text;
    /// What relative paths in `text` start from. They are changed so that they name the same files from `path`.
    std::string folder;
    SHARDSCOPE_FIELDS(path, text, folder)
};

} // namespace shardscope
