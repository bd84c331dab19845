#pragma once

// These messages are about runs of the user's own command, and about what a watched script reports.

#include "engine/support/finding.h"

namespace shardscope {

/// What `shardscope run` starts.
struct ScriptSpec {
    /// No shell reads these words. Without any, the run's last command starts again with its options.
    std::vector<std::string> command;
    /// The command starts in this folder, which is the working folder by default.
    std::string folder;
    /// The script saves below this folder, which is RUN/checkpoints by default.
    std::string checkpoints;
    /// A failed or preempted command starts again at most this many times.
    std::optional<int> restarts;
    SHARDSCOPE_FIELDS(command, folder, checkpoints, restarts)
};

/// What a script tells about itself when it calls `watch`.
struct WatchedScript {
    int ranks = 1;
    /// The description is one line, such as "LlamaForCausalLM, AdamW, FSDP2".
    std::string description;
    /// The total is 0 if it is not known.
    Index steps = 0;
    bool onGpus = false;
    /// This is the folder that it saves in, if it knows one.
    std::string checkpoints;
    /// The settings are sections of a DeepSpeed config, or the optimizer's own.
    Json config;
    SHARDSCOPE_FIELDS(ranks, description, steps, onGpus, checkpoints, config)
};

struct JoinRunReply {
    int attempt = 1;
    /// The rank writes its files here.
    std::string folder;
    /// The run looks for checkpoints here.
    std::string checkpoints;
    /// The script was given a checkpoint of this step to resume.
    Index resumeStep = 0;
    /// These name the rank's process in its heartbeat.
    std::string host;
    Index processStarted = 0;
    /// Each of the request's tensors belongs to this layer.
    std::vector<std::string> layers;
    SHARDSCOPE_FIELDS(attempt, folder, checkpoints, resumeStep, host, processStarted, layers)
};

/// Each rank of a watched script sends this once. The ranks of one launch get the same attempt.
struct JoinRunRequest {
    static constexpr std::string_view operation = "join_run";
    using Reply = JoinRunReply;
    std::string run;
    /// `shardscope run` has given the script this attempt. Without one, something else has launched it.
    std::optional<int> attempt;
    int rank = 0;
    int pid = 0;
    WatchedScript script;
    std::vector<std::string> tensors;
    std::string onAlert;
    SHARDSCOPE_FIELDS(run, attempt, rank, pid, script, tensors, onAlert)
};

/// A finding about a run.
struct Alert : Finding {
    /// The trouble began at this step, in this layer if one can be named.
    Index step = 0;
    std::string layer;
    int attempt = 0;
    SHARDSCOPE_FIELDS(severity, code, message, advice, file, rank, tensors, role, elementBegin, elementEnd, key, fix,
                      step, layer, attempt)

    /// The loss was not recorded for this many steps before `step`, so the trouble may have begun in any of them.
    Index unseenSteps = 0;
    Index lastCalmStep() const { return step - 1 - unseenSteps; }
};

/// Unlike the others, this alert goes away when the ranks move again.
inline constexpr std::string_view stallCode = "stall";

/// The trained parameters of one layer at one step, over all ranks. What the optimizer does not have is absent.
struct LayerSample {
    std::string layer;
    Index elements = 0;
    /// These are Euclidean norms: of the weights after the step, of the gradient as the optimizer got it, and of the
    /// change of the weights.
    double weightNorm = 0;
    double gradientNorm = 0;
    std::optional<double> updateNorm;
    /// This is the RMS of exp_avg / (sqrt(exp_avg_sq) + eps), over the elements that ever got a gradient.
    std::optional<double> updateRms;
    Index activeElements = 0;
    std::optional<double> expAvgMin;
    std::optional<double> expAvgMax;
    std::optional<double> expAvgSqMin;
    std::optional<double> expAvgSqMax;
    Index nonFiniteWeights = 0;
    Index nonFiniteGradients = 0;
    Index nonFiniteMoments = 0;
    SHARDSCOPE_FIELDS(layer, elements, weightNorm, gradientNorm, updateNorm, updateRms, activeElements, expAvgMin,
                      expAvgMax, expAvgSqMin, expAvgSqMax, nonFiniteWeights, nonFiniteGradients, nonFiniteMoments)
};

struct RunLayersReply {
    /// There is no step if nothing was sampled up to the one that was asked for.
    std::optional<Index> step;
    /// The layers are in the model's order.
    std::vector<LayerSample> layers;
    /// These layers are left out, as the ranks' shards do not add up to them.
    std::vector<std::string> incomplete;
    /// These are all the steps that have a sample.
    std::vector<Index> steps;
    SHARDSCOPE_FIELDS(step, layers, incomplete, steps)
};

struct RunLayersRequest {
    static constexpr std::string_view operation = "run_layers";
    using Reply = RunLayersReply;
    std::string run;
    /// The reply has the last sample up to this step, or the newest.
    std::optional<Index> step;
    SHARDSCOPE_FIELDS(run, step)
};

struct RunLogReply {
    std::string file;
    std::string text;
    SHARDSCOPE_FIELDS(file, text)
};

/// Asks for the end of what a run's command has printed, or one of its ranks.
struct RunLogRequest {
    static constexpr std::string_view operation = "run_log";
    using Reply = RunLogReply;
    std::string run;
    std::optional<int> rank;
    /// The default is the last attempt.
    std::optional<int> attempt;
    Index bytes = 1 << 20;
    SHARDSCOPE_FIELDS(run, rank, attempt, bytes)
};

} // namespace shardscope
