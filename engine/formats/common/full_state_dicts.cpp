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
