#pragma once

// These requests and replies launch, steer and watch training runs.

#include "engine/messages/checkpoint.h"
#include "engine/messages/events.h"
#include "engine/messages/run_config.h"
#include "engine/messages/scripts.h"

namespace shardscope {

/// What to launch: the arguments of `shardscope train`, or with `script` those of `shardscope run`.
struct RunSpec {
    std::string out;
    /// The files apply first, then `text`, then `set`. A resumed run without any of them keeps its config.
    std::vector<std::string> configs;
    std::string text;
    /// Each has the form "KEY.PATH=VALUE".
    std::vector<std::string> set;
    /// Paths in `text` and `set` are relative to this, which is the working folder by default.
    std::string folder;
    std::optional<int> ranks;
    DeviceChoice device = DeviceChoice::Auto;
    std::optional<Index> until;
    /// This names a checkpoint. An empty name means the newest whole one of the run.
    std::optional<std::string> resume;
    std::string hostfile;
    std::optional<SlurmOptions> slurm;
    /// Of the members above, a script uses `out`, `ranks`, `resume` and `slurm`.
    std::optional<ScriptSpec> script;
    /// `sh` runs this command for each alert.
    std::string onAlert;
    /// Each checkpoint is copied to this folder or s3:// URL. A run that goes on keeps the one that it had.
    std::string copyTo;
    SHARDSCOPE_FIELDS(out, configs, text, set, folder, ranks, device, until, resume, hostfile, slurm, script, onAlert,
                      copyTo)
};

/// The bytes on the rank that holds most. The first four are as in a MemoryEvent.
struct MemoryPrediction {
    Index weights = 0;
    Index gradients = 0;
    Index optimizer = 0;
    Index buffers = 0;
    /// This estimate is for one micro-batch, and depends on the kernels that libtorch picks.
    Index activations = 0;
    /// These are the peaks of "forward", "backward" and "step".
    std::vector<PhaseMemory> phases;
    Index peak = 0;
    SHARDSCOPE_FIELDS(weights, gradients, optimizer, buffers, activations, phases, peak)
};

struct Prediction {
    int zeroStage = 0;
    Index parameters = 0;
    Index tokensPerStep = 0;
    MemoryPrediction memory;
    /// One rank sends this for gradients, momenta and weights, and the next once a 1-bit optimizer compresses.
    Index bytesPerStep = 0;
    std::optional<Index> compressedBytesPerStep;
    Index checkpointBytes = 0;
    SHARDSCOPE_FIELDS(zeroStage, parameters, tokensPerStep, memory, bytesPerStep, compressedBytesPerStep,
                      checkpointBytes)
};

struct RunPlan {
    /// A plan is ready if no finding is an error.
    bool ready = false;
    /// The most severe come first.
    std::vector<Finding> findings;
    std::string out;
    /// The count is 0 for a command that does not show it.
    int ranks = 1;
    DeviceChoice device = DeviceChoice::Cpu;
    /// The description is one line, such as "GPT-2, AdamW, ZeRO-2, bf16".
    std::string description;
    Index firstStep = 0;
    Index lastStep = 0;
    std::string resume;
    /// A config with errors has no prediction.
    std::optional<Prediction> prediction;
    /// These predict the same config at each ZeRO stage that it could run at.
    std::vector<Prediction> stages;
    /// The config is merged, and has absolute paths.
    Json config;
    /// Only a Slurm job has a batch script.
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
    /// The phase is that of its Heartbeat, or empty if the rank has not started.
    std::string phase;
    /// These give the last collective that it entered, how many it has entered, and whether it is still in it.
    std::string collective;
    Index collectives = 0;
    bool inCollective = false;
    /// A blamed rank failed, died or held up the others.
    bool blamed = false;
    /// A watched script that stands still has this Python stack, with the innermost call last.
    std::string stack;
    SHARDSCOPE_FIELDS(rank, host, pid, step, phase, collective, collectives, inCollective, blamed, stack)
};

struct RunStatus {
    std::string path;
    RunState state = RunState::Running;
    /// A run that has not ended is "queued", "starting", "training", "stalled", "restarting" or "stopping".
    /// A command that is not watched is "running".
    std::string activity;
    /// The message says why the run stopped, failed or waits.
    std::string message;
    /// Another trainer writes this folder: it can be watched, not steered, and `state` is judged by its files' age.
    bool foreign = false;
    /// All steps are counts of samples, which is what DeepSpeed's own monitor records.
    bool countsSamples = false;
    std::string description;
    Index step = 0;
    /// The total is 0 if it is not known.
    Index steps = 0;
    std::optional<double> loss;
    std::optional<double> valLoss;
    Index bytesSent = 0;
    std::optional<double> secondsPerStep;
    /// This is the newest checkpoint that the run saved.
    std::string checkpoint;
    /// This is the newest one that has been copied to another place.
    std::string copy;
    int attempt = 0;
    int ranks = 0;
    DeviceChoice device = DeviceChoice::Cpu;
    std::string slurmJob;
    std::vector<RankStatus> rankStatus;
    /// The run is the user's own script. It is watched once it has called `watch`.
    bool script = false;
    bool watched = false;
    /// `run` started this command, which is shown without what looks like a secret.
    std::string command;
    /// The command ended with this status. As in a shell, a signal gives 128 plus its number.
    std::optional<int> exitStatus;
    /// The command has been started again this many times since the user last started it.
    int restarts = 0;
    /// The alerts are in the order of their steps.
    std::vector<Alert> alerts;
    SHARDSCOPE_FIELDS(path, state, activity, message, foreign, countsSamples, description, step, steps, loss, valLoss,
                      bytesSent, secondsPerStep, checkpoint, copy, attempt, ranks, device, slurmJob, rankStatus, script,
                      watched, command, exitStatus, restarts, alerts)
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
    /// With this, the reply comes when the action is done, not when it is asked for.
    bool wait = false;
    SHARDSCOPE_FIELDS(run, action, wait)
};

/// A series over the steps, cut into buckets. Each keeps its extremes, so that no spike is hidden.
struct Curve {
    std::string name;
    /// Each bucket with a finite value gives its middle step, and the mean, least and greatest of those values.
    std::vector<double> steps;
    std::vector<double> mean;
    /// The extremes are empty if no bucket holds more than one value.
    std::vector<double> low;
    std::vector<double> high;
    /// Each bucket with a NaN or an infinity gives the step of its first.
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
    /// This says why the checkpoint is not whole. It is empty for a whole one.
    std::string damage;
    SHARDSCOPE_FIELDS(step, path, damage)
};

/// Healthy is only for what has been checked.
SHARDSCOPE_ENUM(Soundness, Unchecked, Healthy, Doubtful, Failing);

/// How a run or a series of checkpoints is doing, and what to do next.
struct Verdict {
    Soundness soundness = Soundness::Unchecked;
    std::string sentence;
    /// The trouble began at this step.
    std::optional<Index> step;
    /// This is the last good checkpoint before the trouble or the failure.
    std::optional<RunCheckpoint> lastHealthy;
    SHARDSCOPE_FIELDS(soundness, sentence, step, lastHealthy)
};

/// What a run had used up at some of its steps, so that a curve can be drawn over that. Both rise with the steps.
struct RunTotals {
    /// Each is empty if the run does not record it.
    Curve tokens;
    Curve seconds;
    SHARDSCOPE_FIELDS(tokens, seconds)
};

struct RankUsage {
    int rank = 0;
    std::string device;
    /// The times are in seconds, averaged over the rank's last steps.
    double compute = 0;
    double communication = 0;
    double waiting = 0;
    std::optional<MemoryEvent> memory;
    /// A watched script has these times instead.
    double data = 0;
    double forward = 0;
    double backward = 0;
    double optimizer = 0;
    SHARDSCOPE_FIELDS(rank, device, compute, communication, waiting, memory, data, forward, backward, optimizer)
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
    std::vector<Index> resumes;
    std::optional<Index> freezeStep;
    bool compresses = false;
    std::vector<RankUsage> ranks;
    std::optional<Prediction> prediction;
    std::optional<ExpertEvent> experts;
    /// These hold the last 500 lines, oldest first, and the end of what mpirun and the ranks printed.
    std::vector<LogLine> log;
    std::string output;
    /// The settings are one flat object, with keys such as "optimizer.params.lr".
    Json settings;
    /// This starts the run again where it last ran.
    RunSpec resume;
    Verdict verdict;
    RunTotals totals;
    /// These name all of the run's own scalars, in natural order. The curve of each is called "tag/" and its name.
    std::vector<std::string> tags;
    SHARDSCOPE_FIELDS(status, curves, checkpoints, resumes, freezeStep, compresses, ranks, prediction, experts, log,
                      output, settings, resume, verdict, totals, tags)
};

struct RunReportRequest {
    static constexpr std::string_view operation = "run_report";
    using Reply = RunReport;
    std::string run;
    StepWindow window;
    /// Of the run's own scalars, only these get a curve. By default all do.
    std::optional<std::vector<std::string>> tags;
    SHARDSCOPE_FIELDS(run, window, tags)
};

/// The compression error that is kept, relative to what was compressed; for a checkpoint, relative to the momentum.
struct ErrorMap {
    /// The rows are tensors or layers, in the model's order.
    std::vector<std::string> rows;
    /// The columns are steps, or a checkpoint's ranks. One that stands for several steps has their greatest error.
    std::vector<Index> columns;
    /// The values are in row-major order.
    std::vector<float> values;
    bool byTensor = false;
    SHARDSCOPE_FIELDS(rows, columns, values, byTensor)
};

struct RankError {
    int rank = 0;
    /// These are Euclidean norms over all tensors, and absent if the checkpoint did not keep this rank's errors.
    std::optional<double> worker;
    std::optional<double> server;
    SHARDSCOPE_FIELDS(rank, worker, server)
};

struct MaskedTensor {
    std::string name;
    Index elements = 0;
    Index masked = 0;
    /// This counts a checkpoint's elements that are not masked although sqrt(v) <= eps.
    Index exposed = 0;
    SHARDSCOPE_FIELDS(name, elements, masked, exposed)
};

struct CompressionTraffic {
    /// These give one rank's bytes for a step without compression, and the mean of the steps with it.
    Index plainPerStep = 0;
    Index compressedPerStep = 0;
    Index saved = 0;
    /// The median compressed step computes this much longer than the median plain one.
    std::optional<double> extraSeconds;
    /// Compression pays below this many bytes a second. It is absent if compression costs no time, or saves no bytes.
    std::optional<double> breakEvenSpeed;
    SHARDSCOPE_FIELDS(plainPerStep, compressedPerStep, saved, extraSeconds, breakEvenSpeed)
};

struct LayerError {
    /// The name is a layer's or a tensor's, as in the map.
    std::string name;
    double error = 0;
    SHARDSCOPE_FIELDS(name, error)
};

struct CompressionReport {
    /// If there is nothing to show, this says why.
    std::string absence;
    /// A checkpoint has no status.
    std::optional<RunStatus> status;
    /// The variance froze at this step, or is set to. It is counted as the config's `freeze_step` is.
    std::optional<Index> freezeStep;
    bool frozen = false;
    ErrorMap map;
    /// A run has "cosine", "variance_change", "bytes_sent", "bytes_uncompressed", "loss", and "worker_error/R" and
    /// "server_error/R" for the first ranks.
    std::vector<Curve> curves;
    std::vector<RankError> ranks;
    /// From here on the variance changed by under 4% in its own time constant.
    std::optional<Index> settledStep;
    std::optional<Finding> advice;
    /// Only tensors with masked or exposed elements are listed, those with the most first.
    std::vector<MaskedTensor> masked;
    Index elements = 0;
    std::optional<CompressionTraffic> traffic;
    /// This says what compressing saves, and whether it hurts.
    Verdict verdict;
    /// The rows of the map have these errors at its last step, or over all ranks. The largest comes first.
    std::vector<LayerError> worst;
    /// The baseline is the same run without compression. Its loss is the curve "baseline_loss".
    std::string baseline;
    /// Where there is none yet, this starts it.
    std::optional<RunSpec> baselineSpec;
    SHARDSCOPE_FIELDS(absence, status, freezeStep, frozen, map, curves, ranks, settledStep, advice, masked, elements,
                      traffic, verdict, worst, baseline, baselineSpec)
};

struct CompressionRequest {
    static constexpr std::string_view operation = "compression";
    using Reply = CompressionReport;
    /// If no run is named, the request is about the checkpoint.
    std::string run;
    CheckpointRef checkpoint;
    StepWindow window;
    /// The map of a run shows this rank's errors.
    int rank = 0;
    /// This asks for a row for each tensor rather than each layer, which is the default if there are few.
    std::optional<bool> byTensor;
    SHARDSCOPE_FIELDS(run, checkpoint, window, rank, byTensor)
};

struct ConfigText {
    /// The name is a preset's title, or the file's absolute path.
    std::string name;
    std::string text;
    SHARDSCOPE_FIELDS(name, text)
};

struct RunPresetsReply {
    std::vector<ConfigText> presets;
    /// This proposes a folder for the next run, which does not exist yet.
    std::string out;
    SHARDSCOPE_FIELDS(presets, out)
};

/// Also unpacks the example text that the presets train on, under ~/.local/share/shardscope.
struct RunPresetsRequest {
    static constexpr std::string_view operation = "run_presets";
    using Reply = RunPresetsReply;
    /// The proposed folder goes beside this one, the present choice of `out`.
    std::string beside;
    SHARDSCOPE_FIELDS(beside)
};

struct ConfigFileRequest {
    static constexpr std::string_view operation = "config_file";
    using Reply = ConfigText;
    std::string path;
    /// If a text is given, it is written before the file is read.
    std::optional<std::string> text;
    /// Relative paths in `text` start from here. They are changed so that they name the same files from `path`.
    std::string folder;
    SHARDSCOPE_FIELDS(path, text, folder)
};

} // namespace shardscope
