#include "engine/formats/consolidated/own_names.h"

#include "engine/edits/tensor_list.h"
#include "engine/formats/consolidated/pretrained_names.h"
#include "engine/layout/layout_index.h"

#include <unordered_set>

namespace shardscope::consolidated {
namespace {

std::optional<Tensor> stacked(const Tensor& own, const std::vector<ExpertPart>& experts,
                              const TensorsByName& exported) {
    std::vector<std::pair<const Tensor*, Box>> matrices;
    for (const ExpertPart& expert : experts)
        matrices.emplace_back(exported.find(expert.name), expert.box);
    return stackMatrices(own.name, own.shape, matrices);
}

std::optional<PretrainedNames> namesOf(const Layout& source, const Layout& exported) try {
    std::vector<const Tensor*> tensors;
    const ModelFiles files = modelFilesOf(exported);
    for (const Tensor& tensor : source.tensors)
        if (files.contains("adapter_config.json") ? tensor.kind == TensorKind::Trainable
                                                  : tensor.kind != TensorKind::Nameless)
            tensors.push_back(&tensor);
    return PretrainedNames(source, tensors, files);
} catch (const Error&) {
    return std::nullopt; // no folder can have been exported from this source
}

} // namespace

std::optional<Layout> withNamesOf(const Layout& source, const Layout& exported) {
    if (exported.format != "safetensors" && exported.format != "plain")
        return std::nullopt;
    const TensorsByName byName(exported);
    const auto isMatched = [&](const Tensor& own) {
        const auto isExported = [&](const std::string& name) { return byName.find(name) != nullptr; };
        return own.kind == TensorKind::Nameless ||
               (isExported(own.name) && std::ranges::all_of(own.aliases, isExported));
    };
    const std::optional<PretrainedNames> names =
        std::ranges::all_of(source.tensors, isMatched) ? std::nullopt : namesOf(source, exported);
    if (!names)
        return std::nullopt;
    std::unordered_map<std::string, std::string> ownNames;
    std::multimap<std::string, std::string> tiedByConfig;
    std::vector<Tensor> stacks;
    std::unordered_set<std::string> inStacks;
    for (const Tensor& own : source.tensors) {
        if (isMatched(own) || !names->keeps(own.name))
            continue;
        const std::vector<ExpertPart> experts = names->expertsIn(own.name, own.shape);
        if (std::optional<Tensor> stack = experts.empty() ? std::nullopt : stacked(own, experts, byName)) {
            stacks.push_back(std::move(*stack));
            for (const ExpertPart& expert : experts)
                inStacks.insert(expert.name);
        } else if (byName.find(names->of(own.name))) {
            ownNames.emplace(names->of(own.name), own.name);
            for (const std::string& alias : own.aliases)
                names->keeps(alias) || byName.find(names->of(alias)) ? void(ownNames.emplace(names->of(alias), alias))
                                                                     : void(tiedByConfig.emplace(own.name, alias));
        }
    }
    // Groups refer to tensors by position.
    if ((ownNames.empty() && stacks.empty()) || (!stacks.empty() && !exported.state.groups.empty()))
        return std::nullopt;
    Layout layout = exported;
    std::erase_if(layout.tensors, [&](const Tensor& tensor) { return inStacks.contains(tensor.name); });
    const auto rename = [&](std::string& name) { name = ownNames.contains(name) ? ownNames.at(name) : name; };
    for (Tensor& tensor : layout.tensors) {
        rename(tensor.name);
        std::ranges::for_each(tensor.aliases, rename);
        for (auto [tie, end] = tiedByConfig.equal_range(tensor.name); tie != end; ++tie)
            tensor.aliases.push_back(tie->second);
    }
    std::ranges::move(stacks, std::back_inserter(layout.tensors));
    return layout;
}

} // namespace shardscope::consolidated
