#include "engine/formats/deepspeed/writer/target_run.h"

#include "engine/formats/common/optimizer_defaults.h"
#include "engine/formats/common/own_metadata.h"
#include "engine/formats/common/parameter_order.h"
#include "engine/formats/common/state_dict.h"
#include "engine/models/split_rules.h"
#include "engine/support/text.h"

namespace shardscope::deepspeed {
namespace {

const Details& detailsOf(const Layout& source) {
    static const Details none;
    const auto* details = dynamic_cast<const Details*>(source.details.get());
    return details ? *details : none;
}

/// Only keys that are there change: they are the user's.
py::Value updated(py::Value value, const std::vector<std::pair<std::string_view, py::Value>>& changes) {
    for (const auto& [key, changed] : changes)
        if (value.find(key) && !changed.isNone())
            value = value.with(key, changed);
    return value;
}

} // namespace

TargetRun::TargetRun(TargetBuilder& builder, bool universal)
    : builder(builder), source(builder.source), saved(detailsOf(source)), universal(universal) {
    chooseTopology();
    chooseMics();
    chooseAutoEp();
    findExperts();
    chooseGroups();
    checkAutoEpBlocks();
    cutTensors();
    chooseStages();
    chooseOptimizerForm();
    chooseGroupLimits();
    stateRequirements();
    stateVariantRequirements();
    builder.target.layout.topology = topology;
    builder.target.layout.topology.dp = dataRanks;
    builder.target.layout.tag = tag;
}

void TargetRun::chooseTopology() {
    const ReshapeRequest& options = builder.reshape;
    topology = source.topology;
    topology.dp = options.dp.value_or(topology.dp);
    topology.tp = options.tp.value_or(topology.tp);
    topology.pp = options.pp.value_or(topology.pp);
    topology.ep = universal ? 1 : options.ep.value_or(topology.ep);
    const bool hasNamedState =
        std::ranges::any_of(source.tensors, [](const Tensor& t) { return t.group && t.kind != TensorKind::Nameless; });
    topology.zeroStage = options.zeroStage.value_or(topology.zeroStage.value_or(!hasNamedState    ? 0
                                                                                : topology.pp > 1 ? 1
                                                                                                  : 2));
    if (Index{topology.dp} * topology.tp * topology.pp > maxRanks)
        refuse("{} x {} x {} ranks are over the limit of {}", topology.dp, topology.tp, topology.pp,
               formatCount(maxRanks));
    if (universal && options.ep > 1 &&
        std::ranges::any_of(source.tensors, [](const Tensor& tensor) { return expertNameOf(tensor.name).has_value(); }))
        refuse("DeepSpeed loads experts from a universal checkpoint by their local numbers, which is right only for "
               "--ep 1");
    constexpr std::string_view suffix = "_universal";
    tag = source.tag.empty() || source.format.starts_with("megatron")
              ? fmt::format("global_step{}", source.state.step.value_or(0))
              : source.tag;
    if (tag.ends_with(suffix) && tag.size() > suffix.size())
        tag.resize(tag.size() - suffix.size());
    tag += universal ? suffix : "";
}

void TargetRun::chooseGroups() {
    const auto isNamed = [&](std::size_t member) { return source.tensors[member].kind != TensorKind::Nameless; };
    const bool hasNames = std::ranges::all_of(
        source.state.groups, [&](const ParameterGroup& group) { return std::ranges::all_of(group.members, isNamed); });
    const bool isFp32 = std::ranges::none_of(
        source.tensors, [](const Tensor& t) { return t.weightType() == DType::F16 || t.weightType() == DType::BF16; });
    const bool staysUncut = topology.zeroStage == 0 && !universal && topology.tp * topology.pp == 1 &&
                            source.topology.tp * source.topology.pp == 1;
    isNameless = !hasNames && staysUncut && expertLayers.empty() && (saved.wrapper || isFp32);
    if (hasNames || isNameless)
        groups = source.state.groups;
    const bool hasGroups = !groups.empty();
    // This one group only lets a dry run show the output's size: it is an obstacle to writing.
    if (!hasGroups && (topology.zeroStage > 0 || universal)) {
        ParameterGroup& all = groups.emplace_back();
        for (const Tensor& tensor : source.tensors)
            if ((tensor.kind == TensorKind::Unknown || tensor.kind == TensorKind::Trainable) &&
                isFloating(tensor.weightType()))
                all.members.push_back(indexOf(tensor));
        if (all.members.empty())
            refuse("the source has no named parameters, which ZeRO needs; --names can give them");
    }
    // A source under AutoEP may leave open where transformers has the experts, but not where AutoEP has them.
    const bool needsOrder = !universal && !(autoEp && saved.autoEp);
    std::optional<Finding> unproven =
        unprovenGroups(source, hasGroups, needsOrder ? GroupEvidence::Order : GroupEvidence::Members);
    if (unproven && saved.autoEp && !source.model) {
        unproven->message = "DeepSpeed loads parameters by position, and AutoEP's files do not say whether this model "
                            "lists its routers or its experts first";
        unproven->advice = "Give the model's config.json with --model.";
    }
    if (unproven && !groups.empty())
        builder.target.obstacles.push_back(std::move(*unproven));
    for (const Tensor& tensor : source.tensors)
        m_kinds.push_back(tensor.kind == TensorKind::Nameless || tensor.kind == TensorKind::Frozen ? tensor.kind
                          : tensor.kind == TensorKind::Trainable                                   ? TensorKind::Frozen
                                                                 : TensorKind::Buffer);
    std::optional<Finding> unset;
    for (ParameterGroup& group : groups) {
        const py::Value known = hyperparametersOf(builder, group.hyperparameters, &group - groups.data());
        unset = unset ? unset : unknownHyperparameters(group.hyperparameters, known);
        group.hyperparameters = known;
        for (const std::size_t member : group.members)
            m_kinds[member] = isNamed(member) ? TensorKind::Trainable : TensorKind::Nameless;
    }
    // A universal checkpoint's loader changes only the hyperparameters that it finds.
    if (unset && !universal)
        builder.target.obstacles.push_back(std::move(*unset));
    std::vector<std::string> unknown;
    for (const Tensor& tensor : source.tensors)
        if (tensor.kind == TensorKind::Unknown && kindOf(tensor) == TensorKind::Buffer &&
            isFloating(tensor.weightType()))
            unknown.push_back(tensor.name);
    if (isStage3() && !unknown.empty())
        builder.warn(
            fmt::format("the source does not tell frozen parameters from buffers; these are written as buffers: {}",
                        joinFirst(unknown)));
}

void TargetRun::chooseOptimizerForm() {
    const py::Value& config = source.state.other["ds_config"];
    DType precision = DType::F32;
    for (const Tensor& tensor : source.tensors)
        if (kindOf(tensor) != TensorKind::Buffer || groups.empty() || isNameless)
            if (const DType type = tensor.weightType();
                (type == DType::F16 || type == DType::BF16) &&
                (precision == DType::F32 || kindOf(tensor) == TensorKind::Trainable))
                precision = type;
    const bool isDeepSpeed = source.format == "deepspeed" && topology.zeroStage > 0;
    const bool wasPrefixed =
        std::ranges::any_of(source.files, [](const File& file) { return file.name.starts_with("bf16_"); });
    const bool hadShards = std::ranges::any_of(source.files, [](const File& file) {
        return file.name.find("zero_pp_rank") != std::string::npos && file.name.ends_with("optim_states.pt");
    });
    bf16 = isDeepSpeed && hadShards && builder.reshape.precision.empty() ? wasPrefixed : precision == DType::BF16;
    const bool accumulatesInFp32 = py::describe(config["data_types"]["grad_accum_dtype"]) == Json("fp32");
    const bool keepsStage =
        topology.zeroStage == source.topology.zeroStage && source.details && builder.reshape.precision.empty();
    bf16Optimizer = bf16 && !groups.empty() && !isNameless &&
                    (keepsStage                ? saved.bf16Optimizer
                     : topology.zeroStage == 1 ? accumulatesInFp32
                                               : topology.zeroStage == 0 && pipeline);
    hasShards = !universal && (topology.zeroStage > 0 || bf16Optimizer);
    m_roundRobin = (saved.roundRobin || config["zero_optimization"]["round_robin_gradients"].truth()) &&
                   !bf16Optimizer && (topology.zeroStage == 1 || topology.zeroStage == 2);

    const std::string type = optimizerTypeOf(source);
    const bool isFusedAdam =
        type.empty() ? !groups.empty() && groups.front().hyperparameters.find("bias_correction") &&
                           !groups.front().hyperparameters.find("max_coeff")
                     : (type == "adam" || type == "adamw") && !config["optimizer"]["params"]["torch_adam"].truth();
    wrapper = (builder.reshape.precision.empty() ? saved.wrapper : std::nullopt)
                  .value_or(precision == DType::F32                                        ? Wrapper::None
                            : isFusedAdam || type == "onebitadam" || type == "zerooneadam" ? Wrapper::Fused
                                                                                           : Wrapper::Unfused);
    if (topology.zeroStage > 0 && !universal && (type.starts_with("onebit") || type == "zerooneadam"))
        builder.warn(
            "DeepSpeed's 1-bit optimizers do not run with ZeRO, so a DeepSpeed run must resume with plain Adam");

    if (!source.state.lossScaler.isNone())
        lossScale = lossScaleOf(source.state.lossScaler);
    else
        lossScale = {.scale = source.state.lossScale.value_or(precision == DType::F16 ? 65536 : 1),
                     .dynamic = precision == DType::F16};
    builder.require(fmt::format("precision: {}", bf16 ? "bf16" : precision == DType::F16 ? "fp16" : "fp32"));
}

void TargetRun::stateRequirements() const {
    if (universal) {
        builder.require("checkpoint.load_universal: true, at any data-parallel size and ZeRO stage 1, 2 or 3");
    } else {
        builder.require(fmt::format("data-parallel size: {}", dataRanks));
        builder.require(fmt::format("zero_optimization.stage: {}", *topology.zeroStage));
    }
    if (topology.tp > 1 || source.topology.tp > 1)
        builder.require(fmt::format("tensor-parallel size: {}", topology.tp));
    if (m_paddedVocabulary && !universal)
        builder.require(fmt::format("padded vocabulary size: {}", *m_paddedVocabulary));
    if (!expertLayers.empty())
        builder.require(fmt::format("ep_size: {}, with max_group_size {} and use_data_before_expert_parallelism {}",
                                    topology.ep, m_maxGroupSize, topology.dataBeforeExperts));
    if (!expertLayers.empty() && topology.tp > 1)
        builder.require(fmt::format("enable_expert_tensor_parallelism: {}", !expertsSpanTensorRanks));
    if (isStage3())
        builder.require(fmt::format("zero_optimization.sub_group_size: {}", m_subGroupSize));
    else if (hasShards && !bf16Optimizer)
        builder.require(fmt::format("zero_optimization.round_robin_gradients: {}", m_roundRobin));
    if (groups.empty())
        builder.require("load_checkpoint(load_module_only=True): there is no optimizer state");
    else
        builder.require(fmt::format("{}, with the same parameters in the same order",
                                    counted(std::ssize(groups), "optimizer group")));

    if (saved.lacksFrozen)
        builder.require("load_checkpoint(load_module_strict=False), with the base model's frozen parameters in place");
    if (saved.exclusion)
        builder.target.layout.findings.push_back(*saved.exclusion);

    const bool keepsRanks = topology.tp == source.topology.tp && topology.pp == source.topology.pp && !isStage3() &&
                            source.topology.zeroStage != 3;
    for (const auto& [key, value] : source.state.other.items())
        if (!keepsRanks && key.isString() && namesRandomState(key.string()) && !value.isNone())
            builder.warn("every rank gets the random state of rank 0");
    if (topology.tp * topology.pp > 100)
        builder.warn(
            "DeepSpeed sorts model files as text, so past 100 model-parallel ranks it gives some ranks another's file");
    if (builder.reshape.subGroupSize && !isStage3())
        builder.warn("--sub-group-size has no effect: only ZeRO stage 3 has sub-groups");
    if (builder.reshape.maxGroupSize && expertLayers.empty() && !autoEp)
        builder.warn("--max-group-size has no effect: the model has no experts");
}

std::optional<Local> TargetRun::localOf(const Tensor& tensor, Coordinates at) const {
    Local local{&tensor, tensor.name, splitOf(tensor), nullptr, tensor.shape, at.tp};
    local.aliases = tensor.aliases;
    renameForAutoEp(local);
    if (pipeline && tensor.kind != TensorKind::Nameless) {
        const LayerName name = *layerNameOf(tensor.name);
        const std::set<int> stages =
            name.number ? std::set{stageOfLayer.at(*name.number)} : tiedLayers.at(name.tie).stages;
        if (!stages.contains(at.pp))
            return std::nullopt;
        local.replica = std::distance(stages.begin(), stages.find(at.pp));
        local.pp = at.pp;
    }
    if (const std::optional<ExpertName> expert = expertsSpanTensorRanks ? expertNameOf(tensor.name) : std::nullopt) {
        const ExpertLayer& layer = expertLayers.at(expert->layer);
        if (expert->number / (layer.experts / layer.ep) % topology.tp != at.tp)
            return std::nullopt;
    }
    local.slice = local.split ? local.split->slices[at.tp] : fullSlice(tensor.shape);
    if (local.split) {
        local.shape = local.split->shapes[at.tp];
        if (local.split->kind != SplitKind::Axis && local.split->kind != SplitKind::Unknown)
            local.replica = local.replica * topology.tp + at.tp;
    }
    return local;
}

std::vector<Local> TargetRun::localsOf(Coordinates at) const {
    std::vector<Local> locals;
    for (const Tensor& tensor : source.tensors)
        if (tensor.kind != TensorKind::Nameless && tensor.bestWeights() && !holdsStackedExperts(tensor) &&
            !isDiscardedByAutoEp(tensor))
            if (std::optional<Local> local = localOf(tensor, at))
                locals.push_back(std::move(*local));
    return locals;
}

void TargetRun::place(const Local& local, std::string_view role, DType dtype, Placement placement, std::size_t copy,
                      std::size_t copies) const {
    const Content* values = local.tensor->find(role);
    if (!values && role::isMoment(role))
        return builder.warn("parameters that have no optimizer state yet get zero moments");
    values = values ? values : local.tensor->bestWeights();
    Part part{local.slice, std::move(placement)};
    const SplitKind kind = local.split ? local.split->kind : SplitKind::Axis;
    if (const std::optional<std::size_t> own = values ? stageCopyOf(local, *values) : std::nullopt)
        part.origin = own;
    else if ((kind == SplitKind::Average || kind == SplitKind::Sum) && values && topology.tp == source.topology.tp &&
             std::ssize(values->replicas) == topology.tp)
        part.origin = local.tp;
    else if (kind == SplitKind::Sum && local.tp > 0 && !role::isMoment(role))
        return; // rank 0 holds the sum, and the others zeros
    builder.addPart(*local.tensor, role, dtype, local.replica * copies + copy, std::move(part));
}

py::Value TargetRun::addTensor(FileId file, const Local& local, std::string_view role, DType dtype, std::size_t copy,
                               std::size_t copies) const {
    const TargetBuilder::Slot slot = builder.addSlot(file, dtype, local.count(), Record::Slack::Padding);
    place(local, role, dtype, Placement::single(local.count(), slot.address), copy, copies);
    return slot.view(local.shape);
}

py::Value TargetRun::lossScaler() const {
    py::Value complete = makeLossScaler(lossScale);
    py::Value scaler = source.state.lossScaler;
    if (!scaler.find("cur_scale"))
        return complete;
    for (const auto& [key, value] : complete.node()->call->state->items()) // older releases had fewer attributes
        scaler = scaler.find(key.string()) ? scaler : scaler.with(key.string(), value);
    return scaler;
}

py::Value TargetRun::clientStateOf(Coordinates at) const {
    const bool keepsRanks = topology.tp == source.topology.tp && topology.pp == source.topology.pp &&
                            std::ssize(saved.clientStates) == topology.tp * topology.pp;
    py::Value state = keepsRanks ? saved.clientStates[modelRank(at)] : source.state.other;
    if (saved.autoEp)
        state = state.without({"universal_checkpoint_info", "folding", "autoep_layers"});
    if (m_autoTp)
        state = state.with("universal_checkpoint_info", m_autoTp->info);
    const py::Value padded = m_paddedVocabulary ? py::Value(*m_paddedVocabulary) : py::Value();
    const py::Value& args = state["args"];
    state = updated(
        state, {{"args", updated(args, {{"tensor_model_parallel_size", topology.tp},
                                        {"model_parallel_size", topology.tp},
                                        {"pipeline_model_parallel_size", topology.pp},
                                        {"pipe_parallel_size", pipeline ? py::Value(topology.pp) : py::Value()},
                                        {"data_parallel_size",
                                         dataRanks / (dataRanks % saved.sequenceRanks == 0 ? saved.sequenceRanks : 1)},
                                        {"world_size", dataRanks * topology.tp * topology.pp},
                                        {"moe_expert_parallel_size", topology.ep},
                                        {"padded_vocab_size", padded}})}});
    for (const std::string_view key : {"universal_checkpoint_info", "checkpoint_info"}) {
        py::Value info = updated(state[key], {{"padded_vocab_size", padded}});
        if (info.isMapping() && topology.tp != source.topology.tp)
            info = m_partWidths.empty() ? info.without({"sub_param_shard_widths"})
                                        : updated(info, {{"sub_param_shard_widths", py::makeDict(m_partWidths)}});
        state = updated(state, {{key, info}});
    }
    if (const py::Value config = state["ds_config"]; config.isMapping()) {
        py::Value zero = (config["zero_optimization"].isMapping() ? config["zero_optimization"] : py::makeDict())
                             .with("stage", *topology.zeroStage);
        if (isStage3())
            zero = zero.with("sub_group_size", m_subGroupSize);
        py::Value changed = config.with("zero_optimization", updated(zero, {{"elastic_checkpoint", false}}));
        if (topology.tp != source.topology.tp)
            changed = updated(
                changed, {{"tensor_parallel", updated(config["tensor_parallel"], {{"autotp_size", topology.tp}})}});
        state = state.with("ds_config", withVariants(changed));
    }
    // The model file's order of parameters would pass for the run's.
    if (source.state.groupEvidence != GroupEvidence::Order && universal)
        state = state.with(ownMetadataKey, toText(toJson(OwnMetadata{.groupEvidence = source.state.groupEvidence})));
    if (!source.rules.empty())
        state = state.with(storedRulesKey, source.rules);
    return state;
}

py::Value TargetRun::modelRoot(Coordinates at, py::Items items) const {
    const py::Value scheduler =
        autoEp ? withGroupsOf(source.state.scheduler, groups.size(), groupsOf(at).origins) : source.state.scheduler;
    items.insert(items.end(), {{"lr_scheduler", scheduler},
                               {"global_steps", source.state.step.value_or(0)},
                               {"dp_world_size", dataRanks},
                               {"mp_world_size", topology.tp * topology.pp},
                               {"checkpoint_parallel_dimensions",
                                py::makeDict({{"pp_degree", topology.pp}, {"tp_degree", topology.tp}})},
                               {"ds_version", fmt::format("{}+shardscope", writtenVersion)}});
    std::vector<std::string_view> taken;
    for (const auto& [key, value] : items)
        taken.push_back(key.string());
    const py::Value client = clientStateOf(at).without(taken);
    items.insert(items.end(), client.items().begin(), client.items().end());
    if (!client.find("skipped_steps"))
        items.emplace_back("skipped_steps", 0);
    return py::makeDict(std::move(items));
}

py::Items TargetRun::wrapperItems() const {
    py::Items items;
    if (!bf16Optimizer)
        items = {{"loss_scaler", lossScaler()},
                 {"dynamic_loss_scale", lossScale.dynamic},
                 {"overflow", false},
                 {"zero_stage", py::makeCall(py::makeGlobal("deepspeed.runtime.zero.config", "ZeroStageEnum"),
                                             {*topology.zeroStage})}};
    if (!isStage3() && !saved.gradientClipping.isNone())
        items.emplace_back("clip_grad", saved.gradientClipping);
    return items;
}

void write(TargetBuilder& builder) {
    const TargetRun run(builder, false);
    for (int pp = 0; pp < run.topology.pp; ++pp) {
        for (int tp = 0; tp < run.topology.tp; ++tp) {
            const RankGroups groups = run.groupsOf({0, tp, pp});
            writeModel(run, {0, tp, pp}, groups);
            if (run.hasShards)
                writeShards(run, {0, tp, pp}, groups);
        }
    }
    builder.appendBytes(builder.addFile("latest"), run.tag);
}

} // namespace shardscope::deepspeed
