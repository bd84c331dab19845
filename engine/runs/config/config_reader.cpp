#include "engine/runs/config/config_reader.h"

#include "engine/runs/config/config_document.h"
#include "engine/runs/config/config_section.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

#include <algorithm>

namespace shardscope {
namespace {

constexpr Index maxElements = Index{1} << 50;

void readSchedule(ConfigSection& root, RunConfig& config) {
    config.steps = root.integer("steps", ConfigSection::largest, 1);
    config.seed = root.integer("seed", 0, 0, std::numeric_limits<Index>::max());
    config.saveInterval = root.integer("save_interval", 0, 0);
    config.keepCheckpoints = root.integer("keep_checkpoints", 0, 0);
    config.diagnosticsInterval =
        root.integer("diagnostics_interval", std::clamp<Index>(config.steps / 200, 5, 1000), 1);
    config.stepsPerPrint =
        root.integer("steps_per_print", std::clamp<Index>(config.steps / 10, 1, 100), 1, maxElements);
    config.timeoutSeconds = root.number("timeout_seconds", config.timeoutSeconds, {1, 1e9});
}

void readData(ConfigSection& root, RunConfig& config) {
    ConfigSection keys = root.section("data");
    DataConfig& data = config.data;
    data.train = keys.text("train");
    if (data.train.empty())
        keys.error("train", "missing; give a text file, or a .bin or .npy file of token ids");
    data.validation = keys.text("validation");
    data.sequenceLength = keys.integer("sequence_length", std::min<Index>(config.model.positions, 1024), 1);
    if (data.sequenceLength > config.model.positions)
        keys.error("sequence_length", fmt::format("{} is more than the model's {} positions", data.sequenceLength,
                                                  config.model.positions));
    constexpr int widths[] = {1, 2, 4, 4, 8, 8};
    data.tokenBytes = widths[keys.choice("dtype", {"uint8", "uint16", "uint32", "int32", "uint64", "int64"},
                                         config.model.vocabulary > 65'536 ? 2 : 1)];
    data.validationInterval = keys.integer("validation_interval", std::max<Index>(10, config.steps / 10), 0);
    data.validationSequences = keys.integer("validation_sequences", data.validationSequences, 1);
    data.sampleTokens = keys.integer("sample_tokens", data.sampleTokens, 0, 4096);
    keys.finish();
}

/// As in DeepSpeed, any two of the three sizes give the third.
void readBatch(ConfigSection& root, RunConfig& config) {
    constexpr auto totalKey = "train_batch_size";
    constexpr auto microKey = "train_micro_batch_size_per_gpu";
    constexpr auto accumulationKey = "gradient_accumulation_steps";
    constexpr Index most = 1 << 22;
    const auto given = [&](const char* key) { return root.given(key) ? root.integer(key, 0, 1, most) : 0; };
    Index total = given(totalKey);
    Index micro = given(microKey);
    Index accumulation = given(accumulationKey);
    if (root.raw(totalKey).isNull() && root.raw(microKey).isNull())
        root.error(totalKey, fmt::format("missing; give it or {}", microKey));

    const Index ranks = config.ranks;
    if (total == 0 && micro == 0)
        micro = 8;
    if (accumulation == 0)
        accumulation = total > 0 && micro > 0 ? std::max<Index>(1, total / (micro * ranks)) : 1;
    if (micro == 0)
        micro = std::max<Index>(1, total / (accumulation * ranks));
    if (total == 0)
        total = micro * accumulation * ranks;
    if (total != micro * accumulation * ranks)
        root.error(totalKey,
                   fmt::format("{} is not {} x {} x {} (micro-batch x accumulation steps x ranks)", total, micro,
                               accumulation, ranks),
                   total % ranks != 0
                       ? fmt::format("Choose a batch that {} divides, or another number of ranks.", ranks)
                       : fmt::format("Change or remove {} or {}.", microKey, accumulationKey));
    config.batch = {total, micro, accumulation};
    root.resolveAuto(totalKey, total);
    root.resolveAuto(microKey, micro);
    root.resolveAuto(accumulationKey, accumulation);
}

void readLossScale(ConfigSection& fp16, RunConfig& config) {
    LossScaleConfig& scale = config.lossScale;
    scale.fixed = fp16.number("loss_scale", 0);
    scale.initialPower = static_cast<int>(fp16.integer("initial_scale_power", scale.initialPower, 0, 100));
    scale.window = fp16.integer("loss_scale_window", scale.window, 1);
    scale.hysteresis = static_cast<int>(fp16.integer("hysteresis", scale.hysteresis, 0));
    scale.consecutiveHysteresis = fp16.flag("consecutive_hysteresis", false);
    scale.minimum = fp16.number("min_loss_scale", scale.minimum, {1e-30});
    if (config.zero.stage > 0)
        return;
    if (config.precision == Precision::Fp16 && fp16.given("hysteresis") && scale.hysteresis > 1)
        fp16.report(Severity::Note, "ignored_key", "hysteresis",
                    "ignored: without ZeRO, DeepSpeed halves the scale at every overflow");
    scale.hysteresis = 1;
}

Precision precisionNamed(ConfigSection& keys, std::string_view key, Precision fallback) {
    return static_cast<Precision>(keys.choice(key, {"fp32", "bf16", "fp16"}, static_cast<std::size_t>(fallback)));
}

void readPrecision(ConfigSection& root, RunConfig& config) {
    ConfigSection fp16 = root.section("fp16");
    ConfigSection bf16 = root.section(root.given("bfloat16") && !root.given("bf16") ? "bfloat16" : "bf16");
    const bool useFp16 = fp16.flag("enabled", false);
    const bool useBf16 = bf16.flag("enabled", false);
    if (useFp16 && useBf16)
        bf16.error("enabled", "fp16 is enabled too; choose one");
    config.precision = useFp16 ? Precision::Fp16 : useBf16 ? Precision::Bf16 : Precision::Fp32;
    if (root.given("bf16") && root.raw("bfloat16")["enabled"] == Json(!useBf16))
        root.report(Severity::Error, "conflicting_keys", "bfloat16", "contradicts bf16, which is its newer name",
                    "Keep one of them.");
    readLossScale(fp16, config);
    fp16.reject({"fp16_master_weights_and_grads"}, "masters are always fp32");
    fp16.ignore({"auto_cast"}, "the inputs are token ids");
    fp16.ignore({"opt_level", "fp16_opt_level"}, "it belongs to Apex");
    fp16.finish();
    bf16.reject({"bf16_master_weights_and_grads", "bf16_optimizer_states"}, "masters and moments are always fp32");
    bf16.ignore({"immediate_grad_update"}, "it only tunes DeepSpeed's own code");
    config.checkGradOverflow = bf16.flag("check_grad_overflow", bf16.flag("check_overflow", true));
    bf16.ignore({"loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "consecutive_hysteresis",
                 "min_loss_scale", "auto_cast"},
                "it belongs to fp16");
    bf16.finish();

    ConfigSection types = root.section("data_types");
    config.gradientPrecision = precisionNamed(types, "grad_accum_dtype", config.precision);
    if (config.gradientPrecision != config.precision && config.gradientPrecision != Precision::Fp32)
        types.error("grad_accum_dtype", fmt::format("must be fp32 or the weights' {}", nameOf(config.precision)));
    types.rejectUnless("param_dtype", nameOf(config.precision), "fp16 and bf16 choose the weights' type");
    types.ignore({"buffer_dtype"}, "the built-in models have no buffers");
    types.finish();
    root.rejectUnless("communication_data_type", nameOf(config.gradientPrecision),
                      "gradients travel in the type that they are accumulated in");
    root.reject({"amp", "torch_autocast"}, "there is no autocast; use fp16 or bf16");
}

void passOverZeroKeys(ConfigSection& keys) {
    keys.ignore({"offload_optimizer", "offload_param", "cpu_offload", "cpu_offload_param", "cpu_offload_params",
                 "cpu_offload_use_pin_memory"},
                "nothing is offloaded; all state stays on the training device");
    keys.ignore({"contiguous_gradients",
                 "reduce_scatter",
                 "allgather_partitions",
                 "use_multi_rank_bucket_allreduce",
                 "stage3_max_live_parameters",
                 "stage3_max_reuse_distance",
                 "stage3_model_persistence_threshold",
                 "stage3_module_granularity_threshold",
                 "stage3_use_all_reduce_for_fetch_params",
                 "stage3_allgather_sequential",
                 "round_robin_gradients",
                 "memory_efficient_linear",
                 "ignore_unused_parameters",
                 "override_module_apply",
                 "log_trace_cache_warnings",
                 "leaf_module",
                 "enable_sanity_checks",
                 "legacy_stage1",
                 "zero_hpz_partition_size",
                 "mics_shard_size",
                 "mics_hierarchical_params_gather",
                 "pipeline_loading_checkpoint",
                 "save_muon_momentum_buffer_in_memory",
                 "max_live_parameters",
                 "max_reuse_distance",
                 "model_persistence_threshold",
                 "module_granularity_threshold",
                 "use_all_reduce_for_fetch_params",
                 "allgather_sequential",
                 "allgather_size",
                 "max_elements_per_comm",
                 "find_unused_parameters",
                 "grad_hooks"},
                "it only tunes DeepSpeed's own code");
    keys.ignore({"stage3_gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save",
                 "gather_16bit_weights_on_model_save"},
                "`shardscope merge` makes full weights from any checkpoint");
    keys.ignore({"elastic_checkpoint"}, "any checkpoint resumes on any number of ranks");
    keys.rejectUnless("load_from_fp32_weights", true, "resuming always loads the fp32 masters");
    keys.reject({"zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients",
                 "zeropp_loco_param", "zenflow"},
                "it is not built in");
}

void readZero(ConfigSection& root, RunConfig& config) {
    ZeroConfig& zero = config.zero;
    if (const Json& old = root.raw("zero_optimization"); old.isBool()) {
        zero.stage = old.boolean() ? 1 : 0;
        zero.allgatherBucketSize = root.integer("allgather_size", zero.allgatherBucketSize, 1, maxElements);
        return;
    }
    ConfigSection keys = root.section("zero_optimization");
    zero.stage = static_cast<int>(keys.integer("stage", 0, 0, 3));
    // The Trainer fills in these values.
    const Index width = config.model.width;
    keys.resolveAuto("reduce_bucket_size", width * width);
    keys.resolveAuto("stage3_prefetch_bucket_size", width * width * 9 / 10);
    keys.resolveAuto("stage3_param_persistence_threshold", 10 * width);
    zero.reduceBucketSize = keys.integer("reduce_bucket_size", zero.reduceBucketSize, 1, maxElements);
    zero.allgatherBucketSize = keys.integer("allgather_bucket_size", zero.allgatherBucketSize, 1, maxElements);
    zero.overlapComm = keys.flag("overlap_comm", zero.overlapComm);
    zero.subGroupSize = keys.integer("sub_group_size", zero.subGroupSize, 1, maxElements);
    // DeepSpeed takes these with or without the prefix.
    const auto stage3 = [&](const std::string& key, Index usual) {
        return keys.integer("stage3_" + key, keys.integer(key, usual, 0, maxElements), 0, maxElements);
    };
    zero.prefetchBucketSize = stage3("prefetch_bucket_size", zero.prefetchBucketSize);
    zero.paramPersistenceThreshold = stage3("param_persistence_threshold", zero.paramPersistenceThreshold);
    passOverZeroKeys(keys);
    keys.finish();
}

void readActivationCheckpointing(ConfigSection& root, RunConfig& config) {
    constexpr auto key = "activation_checkpointing";
    if (!root.raw(key).isObject()) {
        config.activationCheckpointing = root.flag(key, config.activationCheckpointing);
        return;
    }
    ConfigSection keys = root.section(key);
    config.activationCheckpointing = keys.flag("enabled", config.activationCheckpointing);
    keys.ignore({"partition_activations", "cpu_checkpointing", "contiguous_memory_optimization", "number_checkpoints",
                 "synchronize_checkpoint_boundary", "profile"},
                "\"enabled\": true recomputes every block, and nothing else is set here");
    keys.finish();
}

void readTensorBoard(ConfigSection& root, RunConfig& config) {
    ConfigSection keys = root.section("tensorboard");
    const fs::path folder = keys.text("output_path");
    const fs::path name = keys.text("job_name");
    if (keys.flag("enabled", false))
        config.tensorboard = (folder.empty() ? "tensorboard" : folder) / name.relative_path();
    keys.finish();
}

void passOverRootKeys(ConfigSection& root) {
    root.ignore({"wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler", "comms_logger",
                 "comms_config", "monitor_config", "csv_monitor", "wandb", "comet", "timers", "log_level"},
                "the run's own events record times, memory and traffic");
    root.ignore({"zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "disable_allgather", "allgather_size",
                 "prescale_gradients", "gradient_predivide_factor", "sparse_gradients", "aio", "graph_harvesting",
                 "compile", "checkpoint", "nebula", "vocabulary_size", "dataloader_drop_last",
                 "seq_parallel_communication_data_type", "use_data_before_expert_parallelism", "datastates",
                 "managed_gradient_accumulation", "use_node_local_storage"},
                "it only tunes DeepSpeed's own code");
    root.ignore({"data_parallel_size"}, "--ranks sets it");
    root.rejectUnless("gradient_allreduce_op", "mean", "gradients are always averaged");
    root.reject({"fp32_allreduce"}, "set data_types.grad_accum_dtype to fp32 instead");
    root.reject({"sparse_attention", "progressive_layer_drop", "curriculum_learning", "data_efficiency",
                 "compression_training", "quantize_training", "weight_quantization", "eigenvalue", "elasticity",
                 "autotuning", "hybrid_engine", "pipeline", "tensor_parallel", "expert_parallel"},
                "it is not built in");
    root.rejectUnless("sequence_parallel_size", 1, "sequences are not split");
}

void checkCombinations(ConfigSection& root, const RunConfig& config) {
    const auto conflict = [&](std::string_view key, std::string_view message, const char* advice) {
        root.report(Severity::Error, "bad_combination", key, message, advice);
    };
    const int stage = config.zero.stage;
    const bool oneBitAdam = config.optimizer.kind == OptimizerKind::OneBitAdam;
    if (config.optimizer.compresses() && stage >= 2)
        conflict("zero_optimization.stage",
                 fmt::format("a 1-bit optimizer compresses momentum made from each rank's own full gradient, which "
                             "stage {} averages and partitions during the backward pass",
                             stage),
                 "Use stage 0, or stage 1 with OneBitAdam.");
    else if (config.optimizer.compresses() && stage == 1 && !oneBitAdam)
        conflict("zero_optimization.stage",
                 config.optimizer.kind == OptimizerKind::OneBitLamb
                     ? "1-bit LAMB needs every tensor's full variance on each rank, which stage 1 partitions"
                     : "0/1 Adam takes local steps with all masters and the full variance, which stage 1 partitions",
                 "Use stage 0, or OneBitAdam.");
    else if (oneBitAdam && stage == 1)
        root.report(Severity::Note, "own_design", "zero_optimization.stage",
                    "1-bit Adam with ZeRO-1 is Shardscope's own design; DeepSpeed refuses this config");
    if (config.moe.experts > 0 && stage == 0)
        conflict("zero_optimization.stage", "checkpoints with experts are written only in ZeRO's layout",
                 "Use stage 1 or 2.");
    if (config.moe.experts > 0 && stage == 3)
        conflict("zero_optimization.stage", "stage 3 would partition experts that are already spread over the ranks",
                 "Use stage 2.");
    if (config.moe.experts > 0 && config.optimizer.compresses())
        conflict("optimizer.type", "compressed momentum is averaged over all ranks, but experts differ between them",
                 "Use Adam, AdamW or Lamb.");
}

Json deepspeedPart(Json document) {
    std::erase_if(document.object(), [](const auto& member) {
        const std::initializer_list<std::string_view> ours{"model",
                                                           "data",
                                                           "steps",
                                                           "seed",
                                                           "save_interval",
                                                           "moe",
                                                           "keep_checkpoints",
                                                           "diagnostics_interval",
                                                           "timeout_seconds"};
        return std::ranges::count(ours, member.first) > 0 ||
               (member.first == "activation_checkpointing" && member.second.isBool());
    });
    return document;
}

/// Reads all that does not depend on who brings the model and the data.
void readEngine(ConfigSection& root, RunConfig& config, const std::vector<ParameterSpec>& parameters) {
    readBatch(root, config);
    readOptimizer(root, config, parameters);
    readScheduler(root, config);
    readZero(root, config);
    readPrecision(root, config);
    readActivationCheckpointing(root, config);
    config.gradientClipping = root.number("gradient_clipping", 1);
    readTensorBoard(root, config);
    passOverRootKeys(root);
    root.finish();
    checkCombinations(root, config);
}

} // namespace

CheckedConfig checkConfig(const Json& document, int ranks, DeviceChoice device,
                          const std::vector<ParameterSpec>& parameters) {
    if (ranks < 1 || ranks > maxRanks)
        refuse("the number of ranks must be from 1 to {}, not {}", maxRanks, ranks);
    CheckedConfig checked{{.ranks = ranks, .device = device}, {}};
    RunConfig& config = checked.config;
    Json resolved = document.isObject() ? document : Json(Json::Object());
    ConfigSection root(&resolved, "", checked.findings);
    if (!root.given("steps"))
        root.error("steps", "missing; give the number of optimizer steps");
    readSchedule(root, config);
    const bool isExternal = readTransformersModel(root, config);
    if (!isExternal) {
        readModel(root, config, checked.findings);
        readMoe(root, config);
    }
    readData(root, config);
    readEngine(root, config, isExternal ? parameters : modelSpecOf(config).parameters);
    config.deepspeed = deepspeedPart(std::move(resolved));
    return checked;
}

CheckedConfig checkScriptConfig(const Json& document, int ranks, DeviceChoice device,
                                const std::vector<ParameterSpec>& parameters, std::optional<Index> width) {
    CheckedConfig checked{{.ranks = ranks, .device = device}, {}};
    RunConfig& config = checked.config;
    config.model = {.family = ModelFamily::External, .width = width.value_or(usualWidth)};
    Json resolved = document;
    ConfigSection root(&resolved, "", checked.findings);
    for (const auto& [key, value] : flattenConfig(document))
        if (value == Json("auto") && !key.starts_with("zero_optimization."))
            root.error(key, "\"auto\" is for the Trainer to fill in; give a value");
    if (!root.given("optimizer"))
        root.error("optimizer", "missing; give it here, or give an optimizer to initialize()");
    readSchedule(root, config);
    root.reject({"save_interval", "keep_checkpoints"}, "the script decides when to save, and what to keep");
    readEngine(root, config, parameters);
    if (config.scheduler.kind > SchedulerKind::WarmupLr && config.scheduler.totalNumSteps == ConfigSection::largest)
        root.error("scheduler.params.total_num_steps", "missing");
    if (config.activationCheckpointing)
        root.error("activation_checkpointing", "the script's model has to do that itself",
                   "Use torch.utils.checkpoint, or gradient_checkpointing_enable() of transformers.");
    config.deepspeed = deepspeedPart(std::move(resolved));
    return checked;
}

CheckedConfig checkModelFolder(const fs::path& folder) {
    CheckedConfig checked;
    Json document = Json::Object{{"model", folder.string()}};
    ConfigSection root(&document, "", checked.findings);
    readModel(root, checked.config, checked.findings);
    return checked;
}

bool spoilsConfig(const Finding& finding) {
    return finding.severity == Severity::Error && (finding.code == "bad_value" || finding.code == "bad_combination");
}

void refuseErrors(const std::vector<Finding>& findings) {
    std::vector<std::string> lines;
    for (const Finding& finding : findings)
        if (finding.severity == Severity::Error)
            lines.push_back(finding.message + (finding.advice.empty() ? "" : ". " + finding.advice));
    if (!lines.empty())
        refuseWithList("the run cannot start:", lines);
}

} // namespace shardscope
