#include "engine/formats/adapter_state.h"

#include "engine/edits/borrowing.h"
#include "engine/edits/tensor_list.h"
#include "engine/formats/base_model.h"
#include "engine/formats/common/adapter_names.h"
#include "engine/formats/deepspeed/deepspeed.h"
#include "engine/formats/open.h"
#include "engine/formats/trainers/full_state.h"

#include <unordered_map>

namespace shardscope {
namespace {

constexpr std::string_view savedNamesCode = "saved_adapter_names";

bool hasNameInModel(const Tensor& tensor) {
    return savedAdapterName(tensor.name) != tensor.name;
}

/// A reader of one file makes the two names aliases.
bool dropSavedAlias(Tensor& tensor) {
    for (std::string& alias : tensor.aliases)
        if (savedAdapterName(alias) == tensor.name)
            std::swap(alias, tensor.name);
    return !tensor.aliases.empty() && std::erase(tensor.aliases, savedAdapterName(tensor.name)) > 0;
}

/// Returns whether any state had its weights elsewhere.
bool moveStatesToWeights(Layout& layout) {
    std::unordered_map<std::string, std::size_t> states;
    for (std::size_t index = 0; index < layout.tensors.size(); ++index)
        if (const Tensor& tensor = layout.tensors[index]; !tensor.bestWeights() && hasNameInModel(tensor))
            states.emplace(savedAdapterName(tensor.name), index);
    std::unordered_map<std::size_t, std::size_t> moved;
    for (std::size_t index = 0; !states.empty() && index < layout.tensors.size(); ++index) {
        Tensor& weights = layout.tensors[index];
        const auto found = states.find(weights.name);
        if (found == states.end() || weights.group || !weights.bestWeights())
            continue;
        Tensor joined = layout.tensors[found->second];
        if (!joined.contents.empty() && joined.shape != weights.shape)
            continue;
        joined.shape = weights.shape;
        joined.aliases = weights.aliases;
        joined.contents.insert(joined.contents.begin(), weights.contents.begin(), weights.contents.end());
        weights = std::move(joined);
        moved.emplace(found->second, index);
    }
    if (moved.empty())
        return false;
    TrainingState& state = layout.state;
    for (ParameterGroup& group : state.groups) {
        for (std::size_t& member : group.members)
            member = moved.contains(member) ? moved.at(member) : member;
        // Only now can the optimizer's order be held against the model's.
        if (!std::ranges::is_sorted(group.members) && state.groupEvidence == GroupEvidence::Order)
            state.groupEvidence = GroupEvidence::Members;
    }
    std::vector<std::size_t> kept;
    for (std::size_t index = 0; index < layout.tensors.size(); ++index)
        if (!moved.contains(index))
            kept.push_back(index);
    keepTensors(layout, kept);
    return true;
}

std::optional<Layout> adapterBeside(const Layout& source) try {
    for (const Companion& companion : source.companions) {
        const Location file =
            companion.location.isFolder() ? companion.location / "adapter_model.safetensors" : companion.location;
        if (source.trainer && file.name().starts_with("adapter_model.") && file.isFile())
            if (Layout adapter = openCheckpoint(file); adapter.whole())
                return adapter;
    }
    return std::nullopt;
} catch (const Error&) {
    return std::nullopt; // The reader reports an unusable copy, and the shards are not affected.
}

} // namespace

void joinAdapterNames(Layout& layout) {
    bool hadSavedNames = moveStatesToWeights(layout);
    for (Tensor& tensor : layout.tensors)
        hadSavedNames |= dropSavedAlias(tensor);
    if (hadSavedNames)
        layout.findings.push_back({.severity = Severity::Note,
                                   .code = std::string(savedNamesCode),
                                   .message = "the adapter's weights are stored without the adapter's name, and are "
                                              "listed with it, as in the model"});
}

Layout withSavedEmbeddings(Layout layout, TensorKind kind) {
    const std::optional<Layout> saved = adapterBeside(layout);
    if (!saved)
        return layout;
    const Layout& adapter = *saved;
    std::unordered_map<std::string, std::size_t> held;
    for (std::size_t index = 0; index < layout.tensors.size(); ++index) {
        held.emplace(savedAdapterName(layout.tensors[index].name), index);
        for (const std::string& alias : layout.tensors[index].aliases)
            held.emplace(savedAdapterName(alias), index);
    }
    // Another run's adapter, or one with other names, has nothing to add.
    const auto isHeld = [&](const Tensor& tensor) { return held.contains(tensor.name); };
    if (std::ranges::none_of(adapter.tensors, isHeld))
        return layout;
    for (const Tensor& tensor : borrowTensors(layout, adapter, baseFilePrefix)) {
        if (!isHeld(tensor) && tensor.bestWeights())
            layout.tensors.emplace_back(frozenWeightsOf(tensor)).kind = kind;
        else if (isHeld(tensor) && layout.tensors[held.at(tensor.name)].kind != TensorKind::Trainable)
            layout.tensors[held.at(tensor.name)].kind = kind;
    }
    return layout;
}

std::optional<Layout> withAdapterNamesFor(const Layout& source, std::string_view format) {
    const bool hadSavedNames = std::ranges::count(source.findings, savedNamesCode, &Finding::code) > 0;
    const bool isNewToFsdp = source.trainer && source.trainer->kind == TrainerKind::Trainer && source.format != format;
    const auto isRenamed = [](const Tensor& tensor) {
        return tensor.kind == TensorKind::Trainable && tensor.bestWeights() && hasNameInModel(tensor);
    };
    if ((format != "dcp" && format != fsdpFullFormat) || !(hadSavedNames || isNewToFsdp) ||
        std::ranges::none_of(source.tensors, isRenamed))
        return std::nullopt;
    Layout layout = isNewToFsdp && format == "dcp" ? withSavedEmbeddings(source, TensorKind::Frozen) : source;
    // The Trainer loads only the adapter under FSDP, so nothing more is lost than DeepSpeed left out.
    if (const auto* details = dynamic_cast<const deepspeed::Details*>(source.details.get());
        details && details->exclusion)
        std::erase_if(layout.findings,
                      [&](const Finding& finding) { return finding.message == details->exclusion->message; });
    // From one file, FSDP2 loads the names in the model, and fails on any other.
    if (format == fsdpFullFormat && source.format != format)
        return layout;
    std::vector<Tensor> states;
    std::unordered_map<std::size_t, std::size_t> moved;
    for (std::size_t index = 0; index < layout.tensors.size(); ++index) {
        Tensor& tensor = layout.tensors[index];
        if (!isRenamed(tensor))
            continue;
        if (!hadSavedNames) {
            for (std::size_t copy = 0, aliases = tensor.aliases.size(); copy <= aliases; ++copy)
                if (const std::string name = copy == 0 ? tensor.name : tensor.aliases[copy - 1];
                    savedAdapterName(name) != name)
                    tensor.aliases.push_back(savedAdapterName(name));
            continue;
        }
        const auto isWeights = [](const Content& content) { return !role::isMoment(content.role); };
        moved.emplace(index, layout.tensors.size() + states.size());
        Tensor& state = states.emplace_back(tensor);
        state.aliases.clear();
        std::erase_if(state.contents, isWeights);
        std::erase_if(tensor.contents, std::not_fn(isWeights));
        tensor.name = savedAdapterName(tensor.name);
        tensor.group.reset();
    }
    std::ranges::move(states, std::back_inserter(layout.tensors));
    for (ParameterGroup& group : layout.state.groups)
        for (std::size_t& member : group.members)
            member = moved.contains(member) ? moved.at(member) : member;
    return layout;
}

} // namespace shardscope
