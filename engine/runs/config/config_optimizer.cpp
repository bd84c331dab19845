#include "engine/runs/config/config_reader.h"
#include "engine/runs/config/config_section.h"
#include "engine/support/text.h"

#include <algorithm>
#include <cmath>

namespace shardscope {
namespace {

/// This is the Hugging Face Trainer's default, because its configs are the ones that leave the rate open.
constexpr double trainerLearningRate = 5e-5;

void readCommon(ConfigSection& params, OptimizerConfig& optimizer) {
    params.resolveAuto("lr", trainerLearningRate);
    optimizer.learningRate = params.number("lr", optimizer.learningRate);
    params.resolveAuto("betas", Json::Array{optimizer.beta1, optimizer.beta2});
    if (const auto betas = params.pair("betas")) {
        std::tie(optimizer.beta1, optimizer.beta2) = *betas;
        if (std::min(betas->first, betas->second) < 0 || std::max(betas->first, betas->second) >= 1)
            params.error("betas", "each must be at least 0 and below 1");
    }
    optimizer.epsilon = params.number("eps", optimizer.epsilon, {1e-30});
    // With torch_adam, DeepSpeed builds PyTorch's optimizer, and torch.optim.AdamW decays unless it is told not to.
    const bool torchAdamW = optimizer.kind == OptimizerKind::AdamW && params.flag("torch_adam", false);
    params.resolveAuto("weight_decay", 0.0);
    optimizer.weightDecay = params.number("weight_decay", torchAdamW ? 0.01 : 0);
    params.reject({"amsgrad"}, "AMSGrad is not built in");
    params.reject({"maximize"}, "the loss is always minimized");
    params.reject({"max_grad_norm"}, "DeepSpeed refuses it too; use gradient_clipping");
    params.ignore({"torch_adam", "fused", "foreach", "capturable", "set_grad_none", "fp32_optimizer_states"},
                  "the optimizer is always our fused one, with fp32 state");
    if (optimizer.compresses()) {
        optimizer.biasCorrection = false;
        params.ignore({"bias_correction", "eps_inside_sqrt"}, "DeepSpeed's 1-bit optimizers ignore it too");
    } else {
        optimizer.biasCorrection = params.flag("bias_correction", true);
        params.reject({"eps_inside_sqrt"}, "eps is added outside the root");
    }
}

void readSpecific(ConfigSection& params, OptimizerConfig& optimizer) {
    using enum OptimizerKind;
    if (optimizer.kind == Lamb || optimizer.kind == OneBitLamb) {
        optimizer.maxCoeff = params.number("max_coeff", optimizer.maxCoeff);
        optimizer.minCoeff = params.number("min_coeff", optimizer.minCoeff, {0, optimizer.maxCoeff});
    }
    if (optimizer.kind == OneBitAdam || optimizer.kind == OneBitLamb)
        optimizer.freezeStep = params.integer("freeze_step", optimizer.freezeStep, 1);
    if (optimizer.kind == OneBitLamb) {
        optimizer.coeffBeta = params.number("coeff_beta", optimizer.coeffBeta, {0, 1});
        optimizer.factorMax = params.number("factor_max", optimizer.factorMax);
        optimizer.factorMin = params.number("factor_min", optimizer.factorMin, {0, optimizer.factorMax});
        optimizer.factorThreshold = params.number("factor_threshold", optimizer.factorThreshold);
    }
    if (optimizer.kind == ZeroOneAdam) {
        optimizer.varFreezeStep = params.integer("var_freeze_step", optimizer.varFreezeStep, 1);
        optimizer.varUpdateScaler = params.integer("var_update_scaler", optimizer.varUpdateScaler, 1);
        optimizer.localStepScaler = params.integer("local_step_scaler", optimizer.localStepScaler, 1);
        optimizer.localStepClipper = params.integer("local_step_clipper", optimizer.localStepClipper, 1);
    }
    params.ignore({"adam_w_mode", "max_coeff", "min_coeff", "freeze_step", "coeff_beta", "factor_max", "factor_min",
                   "factor_threshold", "var_freeze_step", "var_update_scaler", "local_step_scaler",
                   "local_step_clipper"},
                  "it belongs to another optimizer");
}

void readBackend(ConfigSection& params, RunConfig& config) {
    const bool asked = params.given("comm_backend_name");
    // DeepSpeed's "compressed" is its device-neutral back end: whichever suits the device.
    const std::size_t name = params.choice("comm_backend_name", {"nccl", "mpi", "compressed"});
    const bool onGpus = config.device == DeviceChoice::Cuda;
    config.backend = onGpus && name != 1 ? CommBackend::Nccl : CommBackend::Mpi;
    if (asked && name == 0 && !onGpus)
        params.report(Severity::Note, "backend_fallback", "comm_backend_name", "NCCL needs GPUs, so MPI is used");
    config.cudaAware = params.flag("cuda_aware", false);
}

NamePatterns readPatterns(ConfigSection& keys, const std::vector<ParameterSpec>& parameters) {
    NamePatterns names{keys.texts("params")};
    if (names.patterns.empty())
        keys.error("params", "missing; give a pattern such as \"*.bias\", or a list of them");
    for (const std::string& pattern : names.patterns) {
        const NamePatterns one{{pattern}};
        if (!parameters.empty() &&
            std::ranges::none_of(parameters, [&](const ParameterSpec& shape) { return one.matches(shape.name); }))
            keys.error("params", fmt::format("'{}' matches no parameter", pattern),
                       fmt::format("Names look like {}.", parameters[parameters.size() / 2].name));
    }
    return names;
}

GroupConfig readGroup(ConfigSection& keys, const RunConfig& config, const std::vector<ParameterSpec>& parameters) {
    GroupConfig group{readPatterns(keys, parameters)};
    const auto matches = [&](const ParameterSpec& shape) { return group.parameters.matches(shape.name); };
    const auto joins = [&](const ParameterSpec& shape) {
        return matches(shape) && config.optimizer.groupOf(shape.name) == 0;
    };
    if (std::ranges::any_of(parameters, matches) && std::ranges::none_of(parameters, joins))
        keys.report(Severity::Error, "conflicting_keys", "params",
                    "earlier groups take every parameter that it matches",
                    "A parameter is in the first group that matches, so move this group up.");
    if (keys.given("lr"))
        group.learningRate = keys.number("lr", 0);
    if (keys.given("weight_decay"))
        group.weightDecay = keys.number("weight_decay", 0);
    if (config.optimizer.kind == OptimizerKind::OneBitAdam)
        group.nonFreeze = keys.flag("non_freeze", false);
    else if (config.optimizer.compresses())
        keys.reject({"non_freeze"}, "only 1-bit Adam has such groups");
    keys.ignore({"non_freeze"}, "this optimizer freezes nothing");
    keys.ignore({"name"}, "groups are numbered");
    keys.reject({"betas", "eps"}, "all groups share it");
    keys.finish();
    return group;
}

MaskConfig readMask(ConfigSection& keys, const std::vector<ParameterSpec>& parameters) {
    MaskConfig mask{readPatterns(keys, parameters)};
    const auto range = [&](const char* key, bool first) -> std::optional<std::pair<Index, Index>> {
        const auto ends = keys.pair(key);
        if (!ends)
            return std::nullopt;
        const auto [begin, end] = *ends;
        for (const ParameterSpec& parameter : parameters) {
            const auto size = static_cast<double>(parameter.shape.empty() ? 0
                                                  : first                 ? parameter.shape.front()
                                                                          : parameter.shape.back());
            const bool fits =
                0 <= begin && begin <= end && end <= size && begin == std::floor(begin) && end == std::floor(end);
            if (!fits && mask.parameters.matches(parameter.name)) {
                keys.error(
                    key, fmt::format("[{}, {}) is no range of the {} {} of {}", begin, end, size, key, parameter.name));
                return std::nullopt;
            }
        }
        return std::pair(static_cast<Index>(begin), static_cast<Index>(end));
    };
    mask.rows = range("rows", true);
    mask.columns = range("columns", false);
    keys.finish();
    return mask;
}

void checkFreeze(ConfigSection& root, const RunConfig& config) {
    const OptimizerConfig& optimizer = config.optimizer;
    const std::string key = std::string("optimizer.params.") + optimizer.freezeKey();
    const Index warmup = config.scheduler.risingSteps();
    const Index usual = usualFreezeStep(config.steps, warmup);
    const std::string advice = usual < config.steps
                                   ? fmt::format("Set it to {} or later, or shorten the warm-up.", usual)
                                   : "Lower scheduler.params.warmup_num_steps, and freeze after the warm-up.";
    if (config.ranks == 1)
        root.report(Severity::Note, "nothing_to_compress", "optimizer.params",
                    "one rank sends nothing, so nothing is compressed");
    if (optimizer.frozenFrom() <= config.steps && optimizer.frozenFrom() < warmup)
        root.report(Severity::Error, "freeze_in_warmup", key,
                    fmt::format("the variance would freeze at step {}, while the learning rate rises until step {}; "
                                "the gradients outgrow such a variance, and training diverges",
                                optimizer.frozenFrom(), warmup),
                    advice);
    else if (optimizer.kind != OptimizerKind::ZeroOneAdam && optimizer.freezeStep > config.steps)
        root.report(Severity::Warning, "never_compresses", key,
                    fmt::format("the run ends at step {}, before compression starts at step {}", config.steps,
                                optimizer.freezeStep),
                    usual < config.steps ? fmt::format("{} is a usual choice here.", usual) : advice);
}

/// Rejects learning rates that the config states, and that the scheduler would not use.
void rejectReplacedRates(ConfigSection& params, const RunConfig& config) {
    const SchedulerConfig& scheduler = config.scheduler;
    if (scheduler.kind == SchedulerKind::WarmupCosineLr) {
        params.rejectUnless("warmup_max_lr", config.optimizer.learningRate,
                            "WarmupCosineLR rises to the optimizer's lr");
        params.rejectUnless("warmup_min_lr", scheduler.warmupMinRatio * config.optimizer.learningRate,
                            "WarmupCosineLR starts from warmup_min_ratio");
    } else {
        params.reject({"warmup_min_ratio"}, "this scheduler starts from warmup_min_lr");
    }
    for (const GroupConfig& group : config.optimizer.groups)
        if (scheduler.warmupMaxLr && group.learningRate && group.learningRate != scheduler.warmupMaxLr)
            params.report(Severity::Error, "conflicting_keys", "warmup_max_lr",
                          fmt::format("{} would replace the lr of {} that the group of {} has", *scheduler.warmupMaxLr,
                                      *group.learningRate, join(group.parameters.patterns, ", ")),
                          "Groups keep their own lr with WarmupCosineLR, or with WarmupLR without warmup_max_lr.");
}

} // namespace

void readOptimizer(ConfigSection& root, RunConfig& config, const std::vector<ParameterSpec>& parameters) {
    OptimizerConfig& optimizer = config.optimizer;
    ConfigSection keys = root.section("optimizer");
    if (!keys.present()) {
        optimizer.learningRate = trainerLearningRate;
        keys.report(Severity::Note, "auto_value", "", "not given, so it is AdamW with a learning rate of 5e-05");
    } else if (keys.raw("type").isNull()) {
        keys.report(Severity::Warning, "auto_value", "type", "not given, so it is AdamW");
    }
    optimizer.kind = static_cast<OptimizerKind>(
        keys.choice("type", {"Adam", "AdamW", "Lamb", "OneBitAdam", "OneBitLamb", "ZeroOneAdam"}, 1));
    ConfigSection params = keys.section("params");
    if (optimizer.kind == OptimizerKind::Adam && params.flag("adam_w_mode", true))
        optimizer.kind = OptimizerKind::AdamW;
    readCommon(params, optimizer);
    readSpecific(params, optimizer);
    readBackend(params, config);
    params.finish();

    for (ConfigSection& group : keys.sections("param_groups"))
        optimizer.groups.push_back(readGroup(group, config, parameters));
    if (optimizer.compresses()) {
        for (ConfigSection& mask : keys.sections("exp_avg_mask"))
            optimizer.masks.push_back(readMask(mask, parameters));
        optimizer.autoMask = keys.flag("auto_mask", true);
    }
    keys.ignore({"exp_avg_mask", "auto_mask"}, "only compressed momentum is masked");
    keys.ignore({"legacy_fusion"}, "the optimizer is always our fused one");
    keys.finish();
}

void readScheduler(ConfigSection& root, RunConfig& config) {
    SchedulerConfig& scheduler = config.scheduler;
    scheduler.totalNumSteps = config.steps;
    ConfigSection keys = root.section("scheduler");
    ConfigSection params = keys.section("params");
    if (keys.present() && !keys.given("type"))
        keys.error("type", "missing; choose WarmupLR, WarmupDecayLR or WarmupCosineLR");
    if (keys.given("type")) {
        scheduler.kind =
            static_cast<SchedulerKind>(1 + keys.choice("type", {"WarmupLR", "WarmupDecayLR", "WarmupCosineLR"}));
        params.resolveAuto("warmup_num_steps", std::max<Index>(2, config.steps / 10));
        scheduler.warmupNumSteps = params.integer("warmup_num_steps", scheduler.warmupNumSteps, 0);
        scheduler.linearWarmup = params.choice("warmup_type", {"log", "linear"}) == 1;
        if (scheduler.kind != SchedulerKind::WarmupLr)
            scheduler.totalNumSteps = params.integer("total_num_steps", config.steps, 1);
        if (scheduler.kind == SchedulerKind::WarmupCosineLr) {
            scheduler.warmupMinRatio = params.number("warmup_min_ratio", 0, {0, 1});
            scheduler.cosMinRatio = params.number("cos_min_ratio", scheduler.cosMinRatio, {0, 1});
        } else {
            scheduler.warmupMinLr = params.number("warmup_min_lr", 0);
            params.resolveAuto("warmup_max_lr", config.optimizer.learningRate);
            const bool given = params.given("warmup_max_lr");
            if (given || scheduler.kind == SchedulerKind::WarmupDecayLr)
                scheduler.warmupMaxLr = params.number("warmup_max_lr", 1e-3);
            if (scheduler.warmupMaxLr && *scheduler.warmupMaxLr != config.optimizer.learningRate)
                params.report(given ? Severity::Note : Severity::Warning, "lr_overridden", "warmup_max_lr",
                              fmt::format("{}{} replaces the optimizer's lr of {}, as in DeepSpeed",
                                          given ? "" : "its default of ", *scheduler.warmupMaxLr,
                                          config.optimizer.learningRate));
        }
        rejectReplacedRates(params, config);
        params.rejectUnless("last_batch_iteration", -1, "the schedule's position comes from the checkpoint");
        params.ignore({"total_num_steps", "warmup_min_ratio", "cos_min_ratio", "warmup_min_lr", "warmup_max_lr"},
                      "it belongs to another scheduler");
        params.finish();
        keys.finish();
        if (scheduler.warmupNumSteps > config.steps)
            params.report(Severity::Warning, "long_warmup", "warmup_num_steps",
                          fmt::format("the run ends at step {}, within the warm-up of {} steps", config.steps,
                                      scheduler.warmupNumSteps));
    }
    if (config.optimizer.compresses())
        checkFreeze(root, config);
    if (config.optimizer.compresses() && !scheduler.linearWarmup)
        params.report(Severity::Warning, "steep_warmup", "warmup_type",
                      fmt::format("1-bit optimizers have no bias correction, so with {} their first updates are too "
                                  "large and the loss ends higher",
                                  keys.present() ? "a logarithmic warm-up" : "no warm-up"),
                      "Use a scheduler with \"warmup_type\": \"linear\".");
}

} // namespace shardscope
