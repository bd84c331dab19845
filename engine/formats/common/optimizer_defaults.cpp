#include "engine/formats/common/optimizer_defaults.h"

#include "engine/support/text.h"

#include <re2/re2.h>

#include <cmath>

namespace shardscope {
namespace {

constexpr std::string_view adamKeys[] = {"lr", "betas", "eps", "weight_decay"};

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

Setting parseSetting(const std::string& text) {
    const std::size_t equals = text.find('=');
    const std::vector<std::string> path = split(lowerCase(trimmed(text.substr(0, equals))), '.');
    const bool hasGroup = path.size() == 3 && path[0] == "group" && parseIndex(path[1]);
    const bool isOfRun = path.size() == 1 && (path.back() == "step" || path.back() == "loss_scale");
    if (equals == std::string::npos || (path.size() != 1 && !hasGroup) ||
        (!isOfRun && std::ranges::find(adamKeys, path.back()) == std::end(adamKeys)))
        refuse("it takes lr, betas, eps, weight_decay, step and loss_scale, as in lr=1e-5 or group.1.weight_decay=0");
    const std::string& key = path.back();
    std::string list = text.substr(equals + 1);
    std::erase_if(list, [](char c) { return c == '[' || c == ']' || c == '(' || c == ')'; });
    // JSON wants a digit before the point, and people leave it out.
    static const RE2 barePoint(R"((^|[,\s])\.)");
    RE2::GlobalReplace(&list, barePoint, R"(\10.)");
    const Json values = parseJson("[" + list + "]", "the value");
    const bool isPair = key == "betas";
    py::List numbers;
    for (const Json& value : values.array()) {
        const double number = value.number();
        if (!(number >= 0 && number < (isPair          ? 1
                                       : key == "step" ? 0x1p53
                                                       : HUGE_VAL)) ||
            (key == "loss_scale" && number == 0))
            refuse("{} is out of range", number);
        numbers.push_back(key == "step" ? py::Value(value.integer()) : py::Value(number));
    }
    if (numbers.size() != (isPair ? 2 : 1))
        refuse("it takes {}", isPair ? "two numbers, as in betas=0.9,0.95" : "one number");
    return {hasGroup ? parseIndex(path[1]) : std::nullopt, key,
            isPair ? py::makeTuple(std::move(numbers)) : numbers.front()};
}

py::Value withSettings(py::Value hyperparameters, const Layout& source, std::size_t group) {
    for (const std::string& text : source.edits ? source.edits->hyperparameters : std::vector<std::string>())
        if (const Setting setting = parseSetting(text); !setting.group || std::cmp_equal(*setting.group, group))
            hyperparameters = hyperparameters.with(setting.key, setting.value);
    return hyperparameters;
}

py::Value hyperparametersOf(const TargetBuilder& builder, const py::Value& saved, std::size_t group) {
    if (saved.find("lr"))
        return saved;
    py::Value known = saved;
    for (const auto& [key, value] : configuredHyperparameters(builder.source))
        known = saved.find(key.string()) ? known : known.with(key.string(), value);
    known = withSettings(known, builder.source, group);
    // DeepSpeed's Adam looks this up, and PyTorch's always corrects the bias.
    return known.find("lr") && !known.find("bias_correction") ? known.with("bias_correction", true) : known;
}

py::Value withTorchAdamKeys(py::Value hyperparameters, bool isDecoupled) {
    for (const auto& [key, value] : py::Items{{"amsgrad", false},
                                              {"maximize", false},
                                              {"foreach", {}},
                                              {"capturable", false},
                                              {"differentiable", false},
                                              {"fused", {}},
                                              {"decoupled_weight_decay", isDecoupled}})
        if (!hyperparameters.find(key.string()))
            hyperparameters = hyperparameters.with(key.string(), value);
    return hyperparameters;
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
