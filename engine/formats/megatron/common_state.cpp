#include "engine/formats/megatron/common_state.h"

#include "engine/formats/common/state_dict.h"
#include "engine/formats/megatron/args.h"
#include "engine/formats/megatron/megatron.h"
#include "engine/support/yaml.h"

namespace shardscope::megatron {

void readCommonState(LayoutBuilder& builder, const py::Value& common, Details& details) {
    Layout& layout = builder.layout;
    TrainingState& state = layout.state;
    if (const std::string name = layout.folder.name(); name == "release" || matchNumbers(name, "iter_{}"))
        layout.tag = name;
    if (common.isMapping())
        state.other = common.without({"optimizer", "opt_param_scheduler", "checkpoint_version", "content_metadata",
                                      "rerun_state_machine", "rng_state"});
    state.scheduler = common["opt_param_scheduler"];
    state.step = trainingStepOf(common);
    if (builder.listing.has(runConfigFile)) {
        builder.parse(builder.expect(std::string(runConfigFile)), [&](const ByteSource& source) {
            if (state.other["args"].isNone())
                state.other = state.other.with("args", argsOfRunConfig(parseYaml(source.location().readText(), "it")));
        });
    }
    if (builder.listing.has(trainStateFile)) {
        const FileId file = builder.expect(std::string(trainStateFile));
        layout.files[file].onlyForResuming = true;
        const py::Value counters = builder.loadTorch(file);
        state.step = state.step ? state.step : trainingStepOf(counters);
        details.trainState = layout.files[file].location;
    }
    if (state.other["args"].find("use_distributed_optimizer"))
        details.hasDistributedOptimizer = state.other["args"]["use_distributed_optimizer"].truth();
    details.impl = implOf(state.other["args"]);
}

int degreeIn(const py::Value& args, std::string_view key, Index shown) {
    const Index degree = stepOf(args[key]).value_or(shown);
    if (degree < 1 || degree > maxRanks)
        refuse("its {} is {}, and the limit is {}", key, degree, maxRanks);
    return static_cast<int>(degree);
}

void setTopology(Layout& layout, const Degrees& degrees, int ranks) {
    const Index ofModel = Index{degrees.pp} * std::max(Index{degrees.tp}, Index{degrees.expertTp} * degrees.ep);
    const py::Value& args = layout.state.other["args"];
    const Index ofData = stepOf(args["data_parallel_size"]).value_or(1);
    const Index least = std::max({Index{ranks}, ofModel, checkedMultiply(ofData, Index{degrees.tp} * degrees.pp)});
    const Index all = std::max<Index>(degreeIn(args, "world_size", least), degreeIn({}, "world_size", least));
    layout.topology = {static_cast<int>(ceilDiv(all, Index{degrees.tp} * degrees.pp)), degrees.tp, degrees.pp,
                       degrees.ep};
}

std::optional<LayerImpl> implOf(const py::Value& args) {
    const py::Value& name = args["transformer_impl"];
    if (!name.isString())
        return std::nullopt;
    return name.string() == "local" ? LayerImpl::local() : LayerImpl{.groupsExperts = args["moe_grouped_gemm"].truth()};
}

py::List optimizersIn(const py::Value& saved) {
    if (saved.isSequence())
        return saved.elements();
    if (!saved.isMapping() || !saved.truth())
        return {};
    if (saved.items().front().first.isString())
        return {saved};
    py::List optimizers;
    for (const auto& [number, optimizer] : saved.items())
        optimizers.push_back(optimizer);
    return optimizers;
}

const py::Value& innerStateOf(const py::Value& optimizer) {
    return optimizer.find("optimizer") ? optimizer["optimizer"] : optimizer;
}

void readGradScaler(LayoutBuilder& builder, const py::Value& scaler, Details& details) {
    if (!scaler.isMapping())
        return;
    details.gradScaler = scaler;
    builder.layout.state.lossScale = py::scalarOf(scaler["scale"]);
}

void keepExtraState(TrainingState& state, const std::string& name, const py::Value& value) {
    if (!value.isNone() && !(value.isTensor() && elementsOf(value.tensor().shape) == 0))
        state.moduleExtras.emplace_back(name, value);
}

void reportUnreadState(LayoutBuilder& builder, const std::string& reason) {
    if (!builder.layout.whole())
        return;
    builder.report({.severity = Severity::Warning,
                    .code = "unread_masters",
                    .message = "the weights are those that the model held, and not the optimizer's masters"});
    builder.report({.severity = Severity::Warning,
                    .code = std::string(finding::unreadState),
                    .message = "optimizer state that cannot be given to its parameters: " + reason,
                    .advice = "Megatron saves it by name with --ckpt-format torch_dist and "
                              "--dist-ckpt-optim-fully-reshardable."});
}

std::vector<std::string> membersIn(const Listing& listing) {
    std::vector<std::string> members;
    for (const std::string& name : listing.folders)
        if (name.starts_with("mp_rank_") && (listing.folder / name / rankFile).exists())
            members.push_back(name);
    if (!members.empty() || recognisesDist(listing))
        for (const std::string_view name : {commonFile, backendFile, runConfigFile, trainStateFile})
            if (listing.has(name))
                members.emplace_back(name);
    return members;
}

} // namespace shardscope::megatron
