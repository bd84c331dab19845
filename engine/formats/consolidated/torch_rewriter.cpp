// A script loads its torch.save file by its own keys, so an edited file has everything under the same ones.

#include "engine/formats/common/full_state_dicts.h"
#include "engine/formats/common/own_metadata.h"
#include "engine/formats/common/parameter_order.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/consolidated/consolidated.h"

namespace shardscope::consolidated {
namespace {

/// Gives a dict of the saved one's class and attributes, which has these items.
py::Value withItems(const py::Value& saved, py::Items items) {
    py::Value dict = saved.without({});
    dict.node()->items = std::move(items);
    return dict;
}

/// Puts the entries, whose names are flattened, back into the nested dicts that they came from.
py::Items nestedAs(const py::Items& saved, py::Items entries) {
    py::Items items;
    for (const auto& [key, value] : saved) {
        if (value.isTensor() || !holdsTensor(value) || (key.isString() && key.string().ends_with("_extra_state")))
            continue;
        if (!value.isMapping() || !key.isString())
            refuse("the file has tensors in a list or an object, which `edit` cannot put back; `merge` takes the same "
                   "edits");
        const std::string prefix = key.string() + '.';
        py::Items inner;
        std::erase_if(entries, [&](const auto& entry) {
            const bool isInside = entry.first.string().starts_with(prefix);
            if (isInside)
                inner.emplace_back(entry.first.string().substr(prefix.size()), entry.second);
            return isInside;
        });
        if (!inner.empty())
            items.emplace_back(key, withItems(value, nestedAs(value.items(), std::move(inner))));
    }
    items.insert(items.end(), entries.begin(), entries.end());
    return items;
}

py::Value optimizerLike(const py::Value& saved, TargetBuilder& builder, FileId file) {
    const Layout& source = builder.source;
    const py::Items& savedStates = saved["state"].items();
    const bool isByName = !savedStates.empty() && savedStates.front().first.isString();
    const bool hasNames = std::ranges::any_of(saved["param_groups"].elements(),
                                              [](const py::Value& group) { return group.find("param_names"); });
    if (auto unproven = unprovenGroups(source, true, isByName ? GroupEvidence::Members : GroupEvidence::Order))
        builder.target.obstacles.push_back(std::move(*unproven));
    return addOptimizerStateDict(builder, file, isByName, hasNames);
}

/// Some scripts keep their one optimizer or scheduler in a list.
py::Value inPlaceOf(const py::Value& saved, const py::Value& value) {
    return saved.isSequence() ? py::makeList({value}) : value;
}

} // namespace

void rewriteTorch(TargetBuilder& builder, const TorchDetails& saved, std::string name) {
    const TrainingState& state = builder.source.state;
    const py::Value model = saved.modelKey.empty() ? saved.root : saved.root[saved.modelKey];
    if (!model.isMapping() || isOptimizerStateDict(saved.root))
        refuse(
            "the file holds no state dict of a model, so `edit` cannot write it again; `merge` takes the same edits");
    const FileId file = builder.addFile(std::move(name));
    py::Items around;
    py::Items own;
    for (const auto& [key, value] : saved.root.items()) {
        const std::string text = key.isString() ? key.string() : "";
        if (const py::Value* other = state.other.find(text))
            around.emplace_back(key, *other);
        else if (!text.empty() && text == saved.schedulerKey)
            around.emplace_back(key, inPlaceOf(value, state.scheduler));
        else if (!text.empty() && text == saved.optimizerKey && !state.groups.empty())
            around.emplace_back(
                key,
                inPlaceOf(value, optimizerLike(value.isSequence() ? value.elements().front() : value, builder, file)));
        else if (!isOptimizerStateDict(value))
            own.emplace_back(key, value);
    }
    py::Items items = nestedAs(saved.modelKey.empty() ? own : model.items(), addModuleStateDict(builder, file).items());
    if (!saved.modelKey.empty())
        items = {{saved.modelKey, withItems(model, std::move(items))}};
    const bool isStateDict = saved.modelKey.empty() && around.empty();
    items.insert(items.end(), around.begin(), around.end());
    // `load_state_dict` would take a further key for a tensor, and passes over an attribute.
    const bool isPlainDict = saved.root.kind() == py::Kind::Dict;
    py::Value root =
        isStateDict && isPlainDict ? py::makeOrderedDict(std::move(items)) : withItems(saved.root, std::move(items));
    const py::Value earlier = saved.root[ownMetadataKey];
    const OwnMetadata note =
        earlier.isString() ? ownMetadataOf(builder.source, false) : OwnMetadata{.edits = builder.source.history};
    if (isStateDict) {
        std::optional<py::Value>& attributes = root.node()->call->state;
        attributes = (attributes && attributes->isMapping() ? *attributes : py::makeDict())
                         .with(ownMetadataKey, toText(toJson(note)));
    } else {
        root = root.with(ownMetadataKey, toText(toJson(note)));
    }
    builder.appendArchive(file, root);
}

} // namespace shardscope::consolidated
