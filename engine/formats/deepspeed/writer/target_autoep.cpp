// This gives the blocks of a transformers model the names and the shares of experts that they have under AutoEP.

#include "engine/formats/deepspeed/writer/target_run.h"
#include "engine/layout/tensor_reader.h"
#include "engine/support/text.h"

namespace shardscope::deepspeed {
namespace {

/// Returns AutoEP's `preset_model` for a `model_type`, or nothing.
std::string presetOf(const std::string& type) {
    if (type == "qwen2_moe" || type == "qwen3_5_moe_text")
        return type == "qwen2_moe" ? "qwen3_moe" : "qwen3_5_moe";
    for (const std::string_view preset : {"mixtral", "qwen3_moe", "qwen3_5_moe", "deepseek_v2", "deepseek_v3"})
        if (type == preset)
            return type;
    return {};
}

/// Returns the blocks that AutoEP would replace, or nothing if the model has no stacked experts.
std::optional<AutoEp> autoEpFor(const Layout& source) {
    const std::string_view stacked = expertMatrices.front().stacked;
    AutoEp autoEp;
    for (const Tensor& tensor : source.tensors) {
        if (tensor.name.ends_with(stacked) && tensor.shape.size() == 3 && tensor.shape[0] <= maxRanks)
            autoEp.addBlock(tensor.name.substr(0, tensor.name.size() - stacked.size()),
                            static_cast<int>(tensor.shape[0]));
        autoEp.gatesSharedExpert |= tensor.name.ends_with(".shared_expert_gate.weight");
    }
    if (autoEp.blocks().empty())
        return std::nullopt;
    const std::string type = modelTypeOf(source);
    if (type.empty())
        refuse("--ep writes this model for AutoEP, whose names depend on the kind of model; give its config.json with "
               "--model");
    if (presetOf(type).empty())
        refuse("--ep writes this model for AutoEP, which has no preset for the model_type '{}'", type);
    autoEp.routerAlias = type.starts_with("deepseek") ? "" : "gate";
    return autoEp;
}

bool isAllZeros(const Layout& source, const Tensor& tensor) {
    const Content* weights = tensor.bestWeights();
    if (!weights || elementsOf(tensor.shape) > maxRanks)
        return false;
    std::vector<float> values(elementsOf(tensor.shape));
    SourceFiles files(source);
    TensorReader(files).read({tensor, *weights}, {0, std::ssize(values)}, values.data());
    return std::ranges::count(values, 0.0F) == std::ssize(values);
}

} // namespace

void TargetRun::chooseAutoEp() {
    const ReshapeRequest& request = builder.reshape;
    if (request.plain && saved.autoEp && request.ep > 1)
        refuse("--plain writes for a run without AutoEP, so it takes no --ep {}", *request.ep);
    if (request.plain && saved.autoEp)
        topology.ep = 1;
    autoEp = request.plain    ? std::nullopt
             : saved.autoEp   ? saved.autoEp
             : request.ep > 1 ? autoEpFor(source)
                              : std::nullopt;
    if ((autoEp || saved.autoEp) && (topology.tp > 1 || topology.pp > 1))
        refuse("AutoEP is not written together with tensor or pipeline parallelism; give --{} 1",
               topology.tp > 1 ? "tp" : "pp");
    if (!autoEp)
        return;
    autoEp->sharesGroups &= isStage3();
    if (topology.dp % topology.ep != 0)
        refuse("an expert-parallel size of {} does not divide {}; give another --ep or --dp", topology.ep,
               counted(topology.dp, "rank"));
    for (const AutoEp::Block& block : autoEp->blocks())
        if (block.experts % topology.ep != 0)
            refuse("an expert-parallel size of {} does not divide the {} experts of {}experts", topology.ep,
                   block.experts, block.prefix);
    if (topology.zeroStage == 0 && !universal && !source.state.groups.empty())
        refuse("AutoEP's optimizer state is written for ZeRO only; give --zero-stage 1, 2 or 3");
}

void TargetRun::checkAutoEpBlocks() const {
    for (const Tensor& tensor : source.tensors) {
        if (holdsStackedExperts(tensor) && isStage3() && kindOf(tensor) != TensorKind::Trainable)
            refuse("AutoEP does not load frozen experts such as {} at ZeRO stage 3; give --zero-stage 1 or 2",
                   tensor.name);
        if (!isDiscardedByAutoEp(tensor))
            continue;
        // The run routes as if the bias were zero, so such a bias is kept without taking any bytes.
        if (isAllZeros(source, tensor))
            builder.addPart(tensor, role::weight, tensor.weightType(), 0, {fullSlice(tensor.shape), {}});
        else
            builder.warn("AutoEP discards the routers' e_score_correction_bias, so it will choose other experts");
    }
}

bool TargetRun::holdsStackedExperts(const Tensor& tensor) const {
    const std::optional<AutoEp::Member> member = autoEp ? autoEp->memberOf(tensor.name) : std::nullopt;
    return member && std::ranges::count(expertMatrices, member->key, &ExpertMatrix::stacked) > 0;
}

bool TargetRun::isDiscardedByAutoEp(const Tensor& tensor) const {
    const std::optional<AutoEp::Member> member = autoEp ? autoEp->memberOf(tensor.name) : std::nullopt;
    return member && member->key == scoreBiasKey && kindOf(tensor) == TensorKind::Buffer;
}

void TargetRun::renameForAutoEp(Local& local) const {
    const std::optional<AutoEp::Member> member = autoEp ? autoEp->memberOf(local.name) : std::nullopt;
    if (!member)
        return;
    constexpr std::string_view router = "router";
    const std::string& prefix = autoEp->blocks()[member->block].prefix;
    const std::string key = autoEp->keyInRun(member->key);
    local.name = prefix + key;
    if (key.starts_with(router) && !autoEp->routerAlias.empty())
        local.aliases.push_back(prefix + autoEp->routerAlias + key.substr(router.size()));
}

std::vector<Local> TargetRun::expertsOf(const std::vector<const Tensor*>& stacked, Index share, Index shares) const {
    std::map<std::pair<std::size_t, std::string_view>, Local> sorted;
    for (const Tensor* tensor : stacked) {
        const AutoEp::Member member = *autoEp->memberOf(tensor->name);
        const AutoEp::Block& block = autoEp->blocks()[member.block];
        for (const ExpertMatrix& matrix : expertMatrices) {
            if (matrix.stacked != member.key)
                continue;
            const Shape& full = tensor->shape;
            if (full.size() != 3 || full[0] != block.experts || full[1] % matrix.parts != 0)
                refuse("{} has the shape {}, which is not that of {} stacked experts", tensor->name, formatShape(full),
                       block.experts);
            const Shape shape{full[0] / shares, full[1] / matrix.parts, full[2]};
            sorted[{member.block, matrix.key}] = {tensor, block.prefix + std::string(matrix.key), nullptr,
                                                  boxSlice({{share * shape[0], matrix.part * shape[1], 0}, shape}),
                                                  shape};
        }
    }
    std::vector<Local> locals;
    for (auto& [place, local] : sorted)
        locals.push_back(std::move(local));
    return locals;
}

std::vector<Local> TargetRun::parametersOf(const Tensor& tensor) const {
    if (holdsStackedExperts(tensor))
        return expertsOf({&tensor}, 0, 1);
    Local local{&tensor, tensor.name, nullptr, fullSlice(tensor.shape), tensor.shape};
    renameForAutoEp(local);
    return {local};
}

py::Value TargetRun::autoEpLayersOf(int dp) const {
    py::List layers;
    const int share = topology.expertRankOf(dp);
    for (const AutoEp::Block& block : autoEp->blocks()) {
        const int each = block.experts / topology.ep;
        layers.push_back(py::makeDict({{"moe_layer_id", layers.size()},
                                       {"module_path", block.prefix.substr(0, block.prefix.size() - 1)},
                                       {"num_experts", block.experts},
                                       {"num_local_experts", each},
                                       {"ep_size", topology.ep},
                                       {"expert_key_prefix", block.prefix + "experts"},
                                       {"checkpoint_format", isStage3() ? "zero3_partitioned" : "per_expert_files"},
                                       {"checkpoint_format_version", isStage3() ? py::Value(1) : py::Value()},
                                       {"ep_group_name", expertGroupName(topology.ep)},
                                       {"ep_rank", share},
                                       {"expert_data_parallel_rank", topology.expertReplicaOf(dp)},
                                       {"expert_data_parallel_world_size", topology.dp / topology.ep},
                                       {"global_expert_start", share * each},
                                       {"global_expert_end", (share + 1) * each}}));
    }
    return py::makeList(std::move(layers));
}

py::Value TargetRun::withAutoEpKeys(const py::Value& root, int dp) const {
    const py::Value layers = autoEpLayersOf(dp);
    py::List counts;
    for (const AutoEp::Block& block : autoEp->blocks())
        counts.emplace_back(block.experts);
    const py::Value info = py::makeDict({{"universal_checkpoint_version", 0.4},
                                         {"expert_parameter_patterns", py::makeList({R"(.*\.experts\.w[123]$)"})},
                                         {std::string(autoEpLayersKey), layers}});
    return root.with("num_experts", py::makeList(std::move(counts)))
        .with(autoEpLayersKey, layers)
        .with("universal_checkpoint_info", info);
}

py::Value TargetRun::autoEpConfig() const {
    const py::Value& own = source.state.other["ds_config"]["expert_parallel"];
    py::Value config = saved.autoEp && own.isMapping() ? own : py::makeDict({{"enabled", true}});
    if (const std::string preset = presetOf(modelTypeOf(source)); !saved.autoEp)
        config = config.with("preset_model", preset);
    return config.with("autoep_size", topology.ep);
}

} // namespace shardscope::deepspeed
