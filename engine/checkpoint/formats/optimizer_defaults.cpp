#include "engine/checkpoint/formats/optimizer_defaults.h"

#include "engine/support/text.h"

namespace shardscope {

std::string optimizerTypeOf(const Layout& source) {
    const py::Value& type = source.state.other["ds_config"]["optimizer"]["type"];
    return type.isString() ? lowerCase(type.string()) : "";
}

py::Value completeHyperparameters(TargetBuilder& builder, const py::Value& saved) {
    if (saved.find("lr"))
        return saved;
    const py::Value& configured = builder.source.state.other["ds_config"]["optimizer"]["params"];
    const py::Items defaults{{"lr", 1e-3},
                             {"betas", py::makeTuple({0.9, 0.999})},
                             {"eps", 1e-8},
                             {"weight_decay", 0.0},
                             {"bias_correction", true}};
    py::Value complete = saved;
    for (const auto& [key, value] : defaults)
        if (const py::Value& given = configured[key.string()]; !saved.find(key.string()))
            complete = complete.with(key.string(), given.isNone() || given.isString() ? value : given);
    builder.warn(fmt::format("the source records no hyperparameters, and saved ones replace the loading job's: set "
                             "them again after loading, or it runs with {}",
                             toText(py::describe(complete))));
    return complete;
}

py::Value scalarStateOf(const Layout& source, const Tensor& tensor) {
    py::Items items;
    // 1-bit optimizers work out these sizes again, for the new number of ranks.
    const py::Value saved = tensor.scalars.isNone()
                                ? py::makeDict()
                                : tensor.scalars.without({"tensor_size", "corrected_tensor_size", "server_chunk_size"});
    for (const auto& [key, value] : saved.items()) {
        if (!value.isTensor() || elementsOf(value.tensor().shape) != 1) {
            items.emplace_back(key, value);
            continue;
        }
        const py::TensorView& view = value.tensor();
        const Index width = bytesOf(view.dtype, 1);
        items.emplace_back(key, py::makeLiteralTensor(view.dtype, view.shape,
                                                      py::contentOf(*view.storage).substr(view.offset * width, width)));
    }
    const std::optional<Index> step = tensor.group && source.state.groups[*tensor.group].step
                                          ? source.state.groups[*tensor.group].step
                                          : source.state.step;
    if (!saved.find("step") && tensor.find(role::expAvg))
        items.emplace(items.begin(), "step", step.value_or(0));
    return py::makeDict(std::move(items));
}

} // namespace shardscope
