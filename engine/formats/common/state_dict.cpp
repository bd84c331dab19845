#include "engine/formats/common/state_dict.h"

#include "engine/support/text.h"

#include <re2/re2.h>

namespace shardscope {
namespace {

std::string keyText(const py::Value& key) {
    return key.isString() ? key.string() : toText(py::describe(key));
}

bool isPickledModule(const py::Value& value) {
    return value.kind() == py::Kind::Object && value["_parameters"].isMapping() && value["_modules"].isMapping();
}

void flatten(const py::Value& value, const std::string& prefix, NamedValues& entries) {
    const auto add = [&](const std::string& key, const py::Value& child) {
        if (key.size() + prefix.size() > 4096)
            refuse("a tensor's name is longer than the limit of 4,096 bytes");
        const bool isContainer = child.isMapping() || child.isSequence() || isPickledModule(child);
        const bool nested = isContainer && !key.ends_with("_extra_state") && holdsTensor(child);
        nested ? flatten(child, prefix + key + ".", entries) : void(entries.emplace_back(prefix + key, child));
    };
    if (isPickledModule(value)) {
        for (const std::string_view kind : {"_parameters", "_buffers", "_modules"})
            for (const auto& [key, child] : value[kind].isMapping() ? value[kind].items() : py::Items())
                if (holdsTensor(child))
                    add(keyText(key), child);
    } else if (value.isMapping()) {
        for (const auto& [key, child] : value.items())
            add(keyText(key), child);
    } else {
        for (std::size_t i = 0; i < value.elements().size(); ++i)
            add(std::to_string(i), value.elements()[i]);
    }
}

struct ViewOrder {
    bool operator()(const py::TensorView* a, const py::TensorView* b) const {
        return std::tie(a->storage, a->offset, a->shape, a->strides, a->dtype) <
               std::tie(b->storage, b->offset, b->shape, b->strides, b->dtype);
    }
};

/// Any other object in a state dict stands for a tensor that we cannot read.
bool isPlainData(const py::Value& value) {
    const std::string type = value.className();
    return value.kind() != py::Kind::Object || value.isMapping() || type == "torch.Size" || type == "torch.device" ||
           type == "argparse.Namespace" || type.starts_with("_io.") || type.starts_with("_codecs.") ||
           type.starts_with("__builtin__.") || type.starts_with("builtins.") || type.starts_with("pathlib.") ||
           type.ends_with("multiarray.scalar");
}

} // namespace

bool holdsTensor(const py::Value& value) {
    if (isPickledModule(value))
        return holdsTensor(value["_parameters"]) || holdsTensor(value["_buffers"]) || holdsTensor(value["_modules"]);
    if (value.isMapping())
        return std::ranges::any_of(value.items(), [](const auto& item) { return holdsTensor(item.second); });
    return value.isTensor() || value.className().starts_with("torch._utils._rebuild") ||
           value.className().starts_with("torch._tensor._rebuild") ||
           (value.isSequence() && std::ranges::any_of(value.elements(), holdsTensor));
}

bool namesRandomState(std::string_view key) {
    static const RE2 words(R"((?i)(^|[^a-z])(rngs?|prng|random_states?)([^a-z]|$))");
    return RE2::PartialMatch(re2::StringPiece(key.data(), key.size()), words);
}

NamedValues flattenStateDict(const py::Value& dict, const std::string& prefix) {
    NamedValues entries;
    flatten(dict, prefix, entries);
    return entries;
}

void addWeights(LayoutBuilder& builder, TensorTable& table, FileId file, const NamedValues& entries) {
    std::map<const py::TensorView*, const Tensor*, ViewOrder> views;
    std::map<std::string, std::vector<std::string>> placeholders;
    for (const auto& [name, value] : entries) {
        if (!value.isTensor()) {
            if (isPlainData(value) || name.ends_with("_extra_state"))
                builder.layout.state.moduleExtras.emplace_back(name, value);
            else
                placeholders[value.className()].push_back(name);
            continue;
        }
        const py::TensorView& view = value.tensor();
        const Tensor*& same = views[&view];
        if (same && elementsOf(view.shape) > 0 && (!table.find(name) || table.find(name) == same)) {
            table.addAlias(name, *same);
            continue;
        }
        Tensor& tensor = table.obtain(name, view.shape);
        addFull(tensor, role::weight, view.dtype, builder.placementOf(file, view));
        same = &tensor;
    }
    const std::string& fileName = builder.layout.files[file].name;
    for (auto& [type, names] : placeholders)
        builder.report(
            {.code = "placeholder",
             .message = fmt::format("{} has {} of {} in place of tensor data: {}", fileName,
                                    counted(std::ssize(names), "object"), type, joinFirst(names)),
             .advice =
                 "Save dense tensors that hold their data; meta, sharded, sparse and quantized ones cannot be read.",
             .file = fileName,
             .tensors = std::move(names)});
}

GroupNames parseGroupNames(std::string_view text) try {
    const Json json = parseJson(text, "the names");
    const Json& groups = json.isObject() ? json["groups"] : json;
    if (!groups.array().empty() && groups.array().front().isString())
        return {fromJson<std::vector<std::string>>(groups)};
    return fromJson<GroupNames>(groups);
} catch (const Error& error) {
    refuse(R"(--names takes JSON such as {{"groups": [["a.weight", "b.weight"], ["a.bias"]]}}: {})", error.what());
}

bool isOptimizerStateDict(const py::Value& value) {
    return value.isMapping() && value["state"].isMapping() && value["param_groups"].isSequence();
}

std::optional<Index> stepOf(const py::Value& value) {
    const std::optional<double> step = py::scalarOf(value);
    return step && *step >= 0 && *step < 0x1p62 ? std::optional(static_cast<Index>(*step)) : std::nullopt;
}

std::optional<Index> trainingStepOf(const py::Value& root) {
    for (const std::string_view key : stepKeys)
        if (const std::optional<Index> step = stepOf(root[key]))
            return step;
    return std::nullopt;
}

void addGroups(LayoutBuilder& builder, const std::vector<NamedGroup>& groups) {
    for (const NamedGroup& group : groups) {
        const auto index = static_cast<int>(builder.layout.state.groups.size());
        builder.layout.state.groups.push_back({.hyperparameters = group.hyperparameters, .step = group.step});
        for (const std::string& name : group.members)
            if (Tensor* tensor = builder.tensors.find(name))
                builder.addToGroup(index, *tensor);
    }
}

} // namespace shardscope
