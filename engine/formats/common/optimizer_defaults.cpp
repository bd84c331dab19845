#include "engine/formats/common/optimizer_defaults.h"

#include "engine/support/text.h"

#include <cmath>

namespace shardscope {
namespace {

constexpr std::string_view adamKeys[] = {"lr", "betas", "eps", "weight_decay"};

/// One `--set`: "lr=1e-5", "betas=0.9,0.95" or "group.1.weight_decay=0".
struct Setting {
    std::optional<Index> group;
    std::string key;
    py::Value value;
};

Setting parseSetting(const std::string& text) try {
    const std::size_t equals = text.find('=');
    const std::vector<std::string> path = split(trimmed(text.substr(0, equals)), '.');
    const bool hasGroup = path.size() == 3 && path[0] == "group" && parseIndex(path[1]);
    if (equals == std::string::npos || (path.size() != 1 && !hasGroup) ||
        std::ranges::find(adamKeys, path.back()) == std::end(adamKeys))
        refuse("it takes lr, betas, eps and weight_decay, as in lr=1e-5 or group.1.weight_decay=0");
    std::string list = text.substr(equals + 1);
    std::erase_if(list, [](char c) { return c == '[' || c == ']' || c == '(' || c == ')'; });
    const Json values = parseJson("[" + list + "]", "the value");
    const bool isPair = path.back() == "betas";
    py::List numbers;
    for (const Json& value : values.array()) {
        if (!(value.number() >= 0 && value.number() < (isPair ? 1 : HUGE_VAL)))
            refuse("{} is out of range", value.number());
        numbers.emplace_back(value.number());
    }
    if (numbers.size() != (isPair ? 2 : 1))
        refuse("it takes {}", isPair ? "two numbers, as in betas=0.9,0.95" : "one number");
    return {hasGroup ? parseIndex(path[1]) : std::nullopt, path.back(),
            isPair ? py::makeTuple(std::move(numbers)) : numbers.front()};
} catch (const Error& error) {
    refuse("--set {}: {}", text, error.what());
}

/// Returns what DeepSpeed's Adam runs with under the checkpoint's config. A value of "auto" was filled in elsewhere.
py::Items configuredHyperparameters(const Layout& source) {
    const py::Value& given = source.state.other["ds_config"]["optimizer"]["params"];
    const std::string type = optimizerTypeOf(source);
    const bool isFusedAdam = (type == "adam" || type == "adamw") && !given["torch_adam"].truth();
    py::Items items;
    for (const auto& [key, fallback] :
         py::Items{{"lr", 1e-3}, {"betas", py::makeTuple({0.9, 0.999})}, {"eps", 1e-8}, {"weight_decay", 0.0}})
        if (const py::Value& value = given[key.string()]; value.isNone() ? isFusedAdam : !value.isString())
            items.emplace_back(key, value.isNone() ? fallback : value);
    return items;
}

} // namespace

std::string optimizerTypeOf(const Layout& source) {
    const py::Value& type = source.state.other["ds_config"]["optimizer"]["type"];
    return type.isString() ? lowerCase(type.string()) : "";
}

py::Value withSettings(py::Value hyperparameters, const std::vector<std::string>& settings, std::size_t group) {
    for (const bool isForOneGroup : {false, true})
        for (const std::string& text : settings)
            if (const Setting setting = parseSetting(text);
                isForOneGroup ? setting.group == static_cast<Index>(group) : !setting.group)
                hyperparameters = hyperparameters.with(setting.key, setting.value);
    return hyperparameters;
}

py::Value hyperparametersOf(const TargetBuilder& builder, const py::Value& saved, std::size_t group) {
    if (saved.find("lr"))
        return saved;
    py::Value known = saved;
    for (const auto& [key, value] : configuredHyperparameters(builder.source))
        known = saved.find(key.string()) ? known : known.with(key.string(), value);
    known = withSettings(known, builder.reshape.set, group);
    // DeepSpeed's Adam looks this up, and PyTorch's always corrects the bias.
    return known.find("lr") && !known.find("bias_correction") ? known.with("bias_correction", true) : known;
}

void checkGivenHyperparameters(const Layout& source, const ReshapeRequest& options) {
    const std::vector<ParameterGroup>& groups = source.state.groups;
    for (const std::string& text : options.set) {
        const Setting setting = parseSetting(text);
        if (setting.group >= std::ssize(groups) && !groups.empty())
            refuse("--set {}: the source has {}, counted from 0", text, counted(std::ssize(groups), "optimizer group"));
        if (!groups.empty() && groups.front().hyperparameters.find("lr"))
            refuse("--set {}: it is for a source without hyperparameters, and this one records its own", text);
        if (options.format == "ort")
            refuse("--set {}: ONNX Runtime takes hyperparameters from the run", text);
    }
}

std::optional<Finding> unknownHyperparameters(const py::Value& saved, const py::Value& completed) {
    std::vector<std::string> unknown;
    for (const std::string_view key : adamKeys)
        if (!saved.find("lr") && !completed.find(key))
            unknown.emplace_back(key);
    if (unknown.empty())
        return std::nullopt;
    return Finding{.code = "unknown_hyperparameters",
                   .message = fmt::format("the source does not record the optimizer's {}, and DeepSpeed replaces the "
                                          "run's hyperparameters with the saved ones",
                                          join(unknown, ", ")),
                   .advice = "Give the run's values, as in --set lr=1e-5 --set betas=0.9,0.999 --set eps=1e-8 --set "
                             "weight_decay=0.1. Or give --like with a checkpoint of that run, or --format universal, "
                             "which leaves them to the run."};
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
