#include "engine/formats/common/own_metadata.h"

#include "engine/formats/common/state_dict.h"

namespace shardscope {

OwnMetadata ownMetadataOf(const Layout& source, bool withOptimizer) {
    OwnMetadata note{.step = source.state.step};
    for (const Tensor& tensor : source.tensors) {
        if (!tensor.aliases.empty()) {
            std::vector<std::string>& names = note.ties.emplace_back(tensor.aliases);
            names.insert(names.begin(), tensor.name);
        }
        if (tensor.kind == TensorKind::Frozen || tensor.kind == TensorKind::Buffer)
            (tensor.kind == TensorKind::Frozen ? note.frozen : note.buffers).push_back(tensor.name);
        if (withOptimizer && tensor.kind == TensorKind::Trainable && note.precision.empty())
            note.precision = nameOf(tensor.weightType());
    }
    if (!withOptimizer)
        return note;
    for (const ParameterGroup& group : source.state.groups) {
        OwnMetadata::Group noted{py::describe(group.hyperparameters.without({role::mask})), group.step};
        for (const std::size_t member : group.members)
            if (source.tensors[member].kind != TensorKind::Nameless)
                noted.members.push_back(source.tensors[member].name);
        if (!noted.members.empty())
            note.groups.push_back(std::move(noted));
    }
    note.groupEvidence = source.state.groupEvidence;
    note.lossScale = source.state.lossScale;
    note.scheduler = py::describe(source.state.scheduler);
    return note;
}

OwnMetadata parseOwnMetadata(std::string_view text) {
    const Json json = parseJson(text, "its Shardscope metadata");
    if (json["version"].integer() > OwnMetadata::currentVersion)
        refuse("it was written by a newer Shardscope (metadata version {})", json["version"].integer());
    return fromJson<OwnMetadata>(json);
}

void applyOwnMetadata(LayoutBuilder& builder, const OwnMetadata& note) {
    TrainingState& state = builder.layout.state;
    state.step = note.step ? note.step : state.step;
    state.lossScale = note.lossScale;
    if (state.scheduler.isNone())
        state.scheduler = py::fromJson(note.scheduler);
    for (const auto& [names, kind] :
         {std::pair(&note.frozen, TensorKind::Frozen), std::pair(&note.buffers, TensorKind::Buffer)})
        for (const std::string& name : *names)
            if (Tensor* tensor = builder.tensors.find(name))
                tensor->kind = kind;
    if (!note.groups.empty())
        state.groupEvidence = note.groupEvidence;
    if (state.groups.empty()) {
        std::vector<NamedGroup> groups;
        for (const OwnMetadata::Group& group : note.groups) {
            py::Value hyperparameters = py::fromJson(group.hyperparameters.object());
            if (hyperparameters["betas"].isSequence())
                hyperparameters = hyperparameters.with("betas", py::makeTuple(hyperparameters["betas"].elements()));
            groups.push_back({hyperparameters, group.step, group.members});
        }
        addGroups(builder, groups);
    }
    for (Tensor& tensor : builder.tensors.all())
        if (tensor.kind == TensorKind::Trainable && !tensor.find(role::master))
            tensor.precision = dtypeNamed(note.precision);
}

} // namespace shardscope
