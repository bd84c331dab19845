#include "engine/formats/megatron/target_run.h"

#include "engine/edits/precision.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/megatron/args.h"
#include "engine/formats/megatron/groups.h"
#include "engine/formats/megatron/megatron.h"
#include "engine/formats/megatron/stages.h"
#include "engine/support/text.h"

#include <numeric>

namespace shardscope::megatron {
namespace {

py::Value floatTensor(const Shape& shape, double value) {
    const auto number = static_cast<float>(value);
    return py::makeLiteralTensor(DType::F32, shape, {reinterpret_cast<const char*>(&number), sizeof number});
}

std::optional<LayerImpl> implFor(const std::string& asked, const std::optional<LayerImpl>& saved,
                                 const py::Value& args) {
    if (asked.empty() || (saved && saved->isTransformerEngine && asked == "transformer_engine"))
        return saved;
    if (asked != "local" && asked != "transformer_engine")
        refuse("--transformer-impl is transformer_engine or local, not '{}'", asked);
    return asked == "local"
               ? LayerImpl::local()
               : LayerImpl{.groupsExperts = !args.find("moe_grouped_gemm") || args["moe_grouped_gemm"].truth()};
}

} // namespace

TargetRun::TargetRun(TargetBuilder& builder)
    : builder(builder), source(builder.source), tensors(namedTensorsOf(source)), args(source.state.other["args"]) {
    builder.requireFullTensors();
    if (const auto* details = dynamic_cast<const Details*>(source.details.get()))
        saved = *details;
    m_describesModel = args.find("num_layers") != nullptr;
    m_hasExperts =
        std::ranges::any_of(tensors, [](const Tensor* t) { return NumberedName::of(t->name).expert.has_value(); });
    impl = implFor(lowerCase(builder.reshape.transformerImpl), saved.impl, args);
    chooseDegrees();
    chooseStages();
    chooseVocabulary();
    checkOptimizer();
    Layout& output = builder.target.layout;
    const bool isResumed = isFormat(source.format) ? source.tag != "release" && source.state.step : hasOptimizer;
    output.tag = isResumed || hasOptimizer ? fmt::format("iter_{:07}", source.state.step.value_or(0)) : "release";
    keepsRankStates = !saved.rankStates.empty() && output.format == source.format && degrees == saved.degrees &&
                      (output.format == torchFormat || output.topology == source.topology);
    updateArgs();
}

void TargetRun::chooseDegrees() {
    const ReshapeRequest& request = builder.reshape;
    const Degrees& old = saved.degrees;
    degrees = {request.tp.value_or(old.tp), request.pp.value_or(old.pp), request.ep.value_or(old.ep)};
    degrees.expertTp =
        m_hasExperts && old.expertTp != old.tp && degrees.tp % old.expertTp == 0 ? old.expertTp : degrees.tp;
    if (degrees.ep > 1 && !m_hasExperts)
        refuse("--ep {} needs a model with experts", degrees.ep);
    if (const auto heads = stepOf(args["num_attention_heads"]); heads && *heads % degrees.tp != 0)
        refuse("--tp {} does not divide the {}", degrees.tp, counted(*heads, "attention head"));
    if (const auto groups = stepOf(args["num_query_groups"]);
        groups > 0 && args["group_query_attention"].truth() && *groups % degrees.tp != 0 && degrees.tp % *groups != 0)
        refuse("--tp {} is neither a divisor nor a multiple of the {}", degrees.tp, counted(*groups, "query group"));
    const Index ofExperts = Index{degrees.expertTp} * degrees.ep;
    const Index step = ofExperts / std::gcd(ofExperts, degrees.tp);
    const Index dp = request.dp ? *request.dp : ceilDiv(source.topology.dp, step) * step;
    if (dp % step != 0)
        refuse("--ep {} needs a --dp that is a multiple of {}, not {}", degrees.ep, step, dp);
    if (checkedMultiply(dp, Index{degrees.tp} * degrees.pp) > maxRanks)
        refuse("the limit is {} ranks", formatCount(maxRanks));
    builder.target.layout.topology = {static_cast<int>(dp), degrees.tp, degrees.pp, degrees.ep};
}

void TargetRun::chooseStages() {
    std::set<Index> numbers;
    for (const Tensor* tensor : tensors)
        if (const NumberedName name = NumberedName::of(tensor->name); name.stack == decoderLayers)
            numbers.insert(*name.layer);
    const Index layers = std::ssize(numbers);
    if (layers > 0 && (*numbers.rbegin() != layers - 1 || stepOf(args["num_layers"]).value_or(layers) != layers))
        refuse("the model has {}, up to number {}, which does not agree with its args", counted(layers, "layer"),
               *numbers.rbegin());
    if (!builder.reshape.partition.empty() || stepOf(args["pipeline_model_parallel_size"]) != degrees.pp || layers == 0)
        m_pipelineArgs = pipelineArgsFor(layers, degrees.pp, builder.reshape.partition);
    chunks = chunksOf(withArgs(args, m_pipelineArgs), layers, degrees.pp);
}

/// The run pads the vocabulary by itself, and all rows that it keeps are written as they are.
void TargetRun::chooseVocabulary() {
    const Tensor* embedding = source.find(embeddingName);
    const Index rows = embedding && !embedding->shape.empty() ? embedding->shape.front() : 0;
    const Index step = vocabularyStepOf(args, degrees.tp);
    const Index size = source.mapping.empty() ? vocabularyOf(source, rows).value_or(rows) : rows;
    const std::optional<Index> padded = stepOf(args["padded_vocab_size"]);
    const bool keepsPadding = stepOf(args["tensor_model_parallel_size"]) == degrees.tp && padded >= size;
    vocabularyRows = keepsPadding ? *padded : ceilDiv(size, step) * step;
}

void TargetRun::checkOptimizer() {
    hasOptimizer = std::ranges::any_of(tensors, [](const Tensor* tensor) { return tensor->group.has_value(); });
    if (!hasOptimizer)
        return;
    for (const Tensor* tensor : tensors)
        if (!tensor->group && !isBuffer(tensor->name))
            refuse("Megatron's optimizer holds every parameter, and the source has no state for {}", tensor->name);
    const std::vector<ParameterGroup>& groups = source.state.groups;
    if (!std::ranges::all_of(
            groups, [](const ParameterGroup& group) { return kindOfGroup(group.hyperparameters).has_value(); }))
        builder.target.obstacles.push_back(
            {.code = "unproven_order",
             .message = "the optimizer's groups are not those of Megatron's rule, and their members are not recorded",
             .advice = "`merge` takes the weights, and torch_dist loads at other degrees as it is."});
}

void TargetRun::updateArgs() {
    const Layout& output = builder.target.layout;
    const DType precision = trainingPrecisionOf(source);
    const Index context = std::max<Index>(stepOf(args["context_parallel_size"]).value_or(1), 1);
    const Index keptContext = output.topology.dp % context == 0 ? context : 1;
    Json changes = Json::Object{{"tensor_model_parallel_size", degrees.tp},
                                {"pipeline_model_parallel_size", degrees.pp},
                                {"expert_model_parallel_size", degrees.ep},
                                {"expert_tensor_parallel_size", degrees.expertTp},
                                {"context_parallel_size", keptContext},
                                {"data_parallel_size", output.topology.dp / keptContext},
                                {"world_size", output.topology.ranks()},
                                {"padded_vocab_size", vocabularyRows},
                                {"ckpt_format", output.format == distFormat ? "torch_dist" : "torch"},
                                {"use_dist_ckpt", output.format == distFormat},
                                {"bf16", precision == DType::BF16},
                                {"fp16", precision == DType::F16}};
    const auto follow = [&](const char* key, const Json& value, bool isNeeded = false) {
        if (isNeeded || (args.find(key) && !args[key].isNone()))
            changes.set(key, value);
    };
    follow("no_save_optim", !hasOptimizer, !hasOptimizer);
    follow("no_save_rng", !keepsRankStates, !keepsRankStates);
    follow("use_distributed_optimizer", saved.hasDistributedOptimizer, hasOptimizer);
    follow("dist_ckpt_optim_fully_reshardable", output.format == distFormat);
    follow("transformer_pipeline_model_parallel_size", degrees.pp);
    follow("tensor_parallel_num_weight_shards", degrees.tp);
    follow("expert_tensor_parallel_num_weight_shards", degrees.expertTp);
    follow("use_legacy_models", false);
    follow("use_mcore_models", true);
    if (impl)
        changes.set("transformer_impl", impl->isTransformerEngine ? "transformer_engine" : "local");
    if (impl && impl->isTransformerEngine && m_hasExperts)
        changes.set("moe_grouped_gemm", impl->groupsExperts);
    args = withArgs(withArgs(args, m_pipelineArgs), changes)
               .with("params_dtype", py::makeGlobal("torch", nameOf(precision)));
}

FileId TargetRun::addFile(const std::string& name, int rank) const {
    return builder.addFile(builder.target.layout.tag + '/' + name, rank);
}

std::vector<std::pair<std::string, DType>> TargetRun::statesOf(const Tensor& parameter) const {
    std::vector<std::pair<std::string, DType>> states;
    if (parameter.group && wrapsOptimizer())
        states.emplace_back(role::master, DType::F32);
    for (const Content& content : parameter.contents)
        if (role::isMoment(content.role))
            states.emplace_back(content.role, DType::F32);
    return states;
}

std::vector<int> TargetRun::groupsOf(bool ofExperts) const {
    std::set<int> groups;
    for (const Tensor* tensor : tensors)
        if (tensor->group && (degrees.separatesExperts() && NumberedName::of(tensor->name).expert) == ofExperts)
            groups.insert(*tensor->group);
    return {groups.begin(), groups.end()};
}

py::Value TargetRun::savedGroup(int group, bool ofExperts) const {
    const ParameterGroup& own = source.state.groups[group];
    return own.hyperparameters.with("is_expert_parallel", ofExperts).with("step", own.step.value_or(0));
}

py::Value TargetRun::stepTensor() const {
    return floatTensor({}, static_cast<double>(source.state.groups.front().step.value_or(0)));
}

bool TargetRun::wrapsOptimizer() const {
    return saved.hasDistributedOptimizer || args["bf16"].truth() || args["fp16"].truth();
}

py::Value TargetRun::wrapped(py::Value inner) const {
    if (!wrapsOptimizer())
        return inner;
    py::Value state = py::makeDict({{"optimizer", std::move(inner)}});
    if (!args["fp16"].truth() || !source.state.lossScale)
        return state;
    const py::Value scaler = saved.gradScaler.isMapping()
                                 ? saved.gradScaler
                                 : py::makeDict({{"growth_tracker", 0}, {"hysteresis_tracker", 2}});
    return state.with("grad_scaler", scaler.with("scale", floatTensor({1}, *source.state.lossScale)));
}

py::Value TargetRun::commonState() const {
    py::Value state = isFormat(source.format) ? source.state.other.without({"args"}) : py::makeDict();
    if (m_describesModel)
        state = state.with("args", args);
    const bool isRelease = builder.target.layout.tag == "release";
    state = state.with("checkpoint_version", 3.0).with("iteration", isRelease ? 0 : source.state.step.value_or(0));
    return hasOptimizer && !source.state.scheduler.isNone() ? state.with("opt_param_scheduler", source.state.scheduler)
                                                            : state;
}

void TargetRun::finish() const {
    const Layout& output = builder.target.layout;
    const bool isRelease = output.tag == "release";
    if (!saved.trainState.empty())
        builder.addCopy(fmt::format("{}/{}", output.tag, trainStateFile), saved.trainState);
    builder.appendBytes(builder.addFile("latest_checkpointed_iteration.txt"),
                        isRelease ? output.tag : std::to_string(source.state.step.value_or(0)));
    const bool isDist = output.format == distFormat;
    const Json own = plainArgsOf(args);
    Json needed = Json::Object{{"ckpt_format", own["ckpt_format"]}};
    std::vector<std::string> keys{"bf16", "fp16", "padded_vocab_size", "tensor_model_parallel_size",
                                  "pipeline_model_parallel_size"};
    keys.insert(keys.end(), pipelineKeys.begin(), pipelineKeys.end());
    if (m_hasExperts)
        keys.insert(keys.end(), {"expert_model_parallel_size", "expert_tensor_parallel_size"});
    if (hasOptimizer)
        keys.emplace_back("use_distributed_optimizer");
    if (!isDist)
        keys.insert(keys.end(),
                    {"transformer_impl", m_hasExperts && impl && impl->groupsExperts ? "moe_grouped_gemm" : ""});
    for (const std::string& key : keys)
        needed.set(key, own[key]);
    needed.set("no_load_optim", !hasOptimizer && !isRelease);
    needed.set("no_load_rng", !keepsRankStates && !isRelease && (!isDist || !m_describesModel));
    builder.require(flagsOf(needed));
    for (const std::string& requirement : saved.requirements)
        builder.require(requirement);
    if (!saved.rankStates.empty() && !keepsRankStates)
        builder.warn("the ranks' random states fit only the same format and degrees, so the run seeds its own");
}

} // namespace shardscope::megatron
