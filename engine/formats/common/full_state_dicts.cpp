#include "engine/formats/common/full_state_dicts.h"

#include "engine/formats/common/optimizer_defaults.h"

namespace shardscope {

py::Value addModuleStateDict(TargetBuilder& builder, FileId file) {
    py::Items items;
    for (const Tensor& tensor : builder.source.tensors) {
        const Content* weights = tensor.kind == TensorKind::Nameless ? nullptr : tensor.bestWeights();
        if (!weights)
            continue;
        const py::Value value = builder.addFull(file, tensor, weights->role, weights->dtype);
        items.emplace_back(tensor.name, value);
        for (const std::string& alias : tensor.aliases)
            items.emplace_back(alias, value);
    }
    if (items.empty())
        refuse("this checkpoint holds no weights");
    const py::Items& extras = builder.source.state.moduleExtras;
    items.insert(items.end(), extras.begin(), extras.end());
    return py::makeOrderedDict(std::move(items));
}

py::Value addParameterState(TargetBuilder& builder, FileId file, const Tensor& tensor) {
    py::Items state = torchScalarsOf(builder.source, tensor);
    for (const Content& content : tensor.contents)
        if (role::isMoment(content.role))
            state.emplace_back(content.role, builder.addFull(file, tensor, content.role, content.dtype));
    return py::makeDict(std::move(state));
}

py::Value addOptimizerStateDict(TargetBuilder& builder, FileId file, bool isByName, bool listsNames) {
    py::Items states;
    py::List groups;
    Index position = 0;
    for (const ParameterGroup& group : builder.source.state.groups) {
        py::List keys;
        py::List names;
        for (const std::size_t member : group.members) {
            const Tensor& tensor = builder.source.tensors[member];
            names.emplace_back(tensor.name);
            keys.push_back(isByName ? names.back() : py::Value(position++));
            if (const py::Value state = addParameterState(builder, file, tensor); state.truth())
                states.emplace_back(keys.back(), state);
        }
        const py::Value saved = hyperparametersOf(builder, group.hyperparameters, groups.size())
                                    .with("params", py::makeList(std::move(keys)));
        groups.push_back(listsNames ? saved.with("param_names", py::makeList(std::move(names))) : saved);
    }
    return py::makeDict(
        {{"state", py::makeDict(std::move(states))}, {"param_groups", py::makeList(std::move(groups))}});
}

py::Items torchScalarsOf(const Layout& source, const Tensor& tensor) {
    py::Items scalars = scalarStateOf(source, tensor).items();
    for (auto& [key, value] : scalars) {
        if (key.string() == "step" && value.isNumber()) {
            const auto step = static_cast<float>(value.number());
            value = py::makeLiteralTensor(DType::F32, {}, {reinterpret_cast<const char*>(&step), sizeof step});
        }
    }
    return scalars;
}

} // namespace shardscope
