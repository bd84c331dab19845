#include "engine/formats/common/own_metadata.h"

#include "engine/formats/common/state_dict.h"

namespace shardscope {

OwnMetadata ownMetadataOf(const Layout& source, bool withOptimizer) {
    OwnMetadata metadata{.step = source.state.step, .edits = source.history};
    for (const Tensor& tensor : source.tensors) {
        if (!tensor.aliases.empty()) {
            std::vector<std::string>& names = metadata.ties.emplace_back(tensor.aliases);
            names.insert(names.begin(), tensor.name);
        }
        if (tensor.kind == TensorKind::Frozen || tensor.kind == TensorKind::Buffer)
            (tensor.kind == TensorKind::Frozen ? metadata.frozen : metadata.buffers).push_back(tensor.name);
        if (withOptimizer && tensor.kind == TensorKind::Trainable && metadata.precision.empty())
            metadata.precision = nameOf(tensor.weightType());
    }
    if (!withOptimizer)
        return metadata;
    for (const ParameterGroup& group : source.state.groups) {
        OwnMetadata::Group saved{py::describe(group.hyperparameters.without({role::mask})), group.step};
        for (const std::size_t member : group.members)
            if (source.tensors[member].kind != TensorKind::Nameless)
                saved.members.push_back(source.tensors[member].name);
        if (!saved.members.empty())
            metadata.groups.push_back(std::move(saved));
    }
    metadata.groupEvidence = source.state.groupEvidence;
    metadata.lossScale = source.state.lossScale;
    metadata.scheduler = py::describe(source.state.scheduler);
    return metadata;
}

OwnMetadata parseOwnMetadata(std::string_view text) {
    const Json json = parseJson(text, "its Shardscope metadata");
    if (json["version"].integer() > OwnMetadata::currentVersion)
        refuse("it was written by a newer Shardscope (metadata version {})", json["version"].integer());
    return fromJson<OwnMetadata>(json);
}

void applyOwnMetadata(LayoutBuilder& builder, const OwnMetadata& metadata) {
    TrainingState& state = builder.layout.state;
    state.step = metadata.step ? metadata.step : state.step;
    state.lossScale = metadata.lossScale;
    builder.layout.history = metadata.edits;
    if (state.scheduler.isNone())
        state.scheduler = py::fromJson(metadata.scheduler);
    for (const auto& [names, kind] :
         {std::pair(&metadata.frozen, TensorKind::Frozen), std::pair(&metadata.buffers, TensorKind::Buffer)})
        for (const std::string& name : *names)
            if (Tensor* tensor = builder.tensors.find(name))
                tensor->kind = kind;
    if (!metadata.groups.empty())
        state.groupEvidence = metadata.groupEvidence;
    if (state.groups.empty()) {
        std::vector<NamedGroup> groups;
        for (const OwnMetadata::Group& group : metadata.groups) {
            py::Value hyperparameters = py::fromJson(group.hyperparameters.object());
            if (hyperparameters["betas"].isSequence())
                hyperparameters = hyperparameters.with("betas", py::makeTuple(hyperparameters["betas"].elements()));
            groups.push_back({hyperparameters, group.step, group.members});
        }
        addGroups(builder, groups);
    }
    for (Tensor& tensor : builder.tensors.all())
        if (tensor.kind == TensorKind::Trainable && !tensor.find(role::master))
            tensor.precision = dtypeNamed(metadata.precision);
}

} // namespace shardscope
