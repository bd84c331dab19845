#include "engine/formats/consolidated/own_names.h"

#include "engine/formats/consolidated/pretrained_names.h"
#include "engine/layout/layout_index.h"

#include <unordered_set>

namespace shardscope::consolidated {
namespace {

/// Returns nothing unless the export holds every one of the experts as a plain matrix, all of one type.
std::optional<Tensor> stacked(const Tensor& own, const std::vector<ExpertPart>& experts,
                              const TensorsByName& exported) {
    Tensor tensor{.name = own.name, .shape = own.shape};
    for (const ExpertPart& expert : experts) {
        const Tensor* matrix = exported.find(expert.name);
        const Content* weights = matrix ? matrix->find(role::weight) : nullptr;
        if (!weights || matrix->shape != Shape{expert.box.size[1], expert.box.size[2]})
            return std::nullopt;
        const Placement& placement = weights->replicas.front().front().placement;
        Content& content = tensor.content(role::weight, weights->dtype);
        if (content.dtype != weights->dtype || !placement.strides().empty())
            return std::nullopt;
        content.replicas.resize(1);
        content.replicas.front().push_back({boxSlice(expert.box), placement});
    }
    return tensor;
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
    const auto isMatched = [&](const Tensor& own) { return own.kind == TensorKind::Nameless || byName.find(own.name); };
    const std::optional<PretrainedNames> names =
        std::ranges::all_of(source.tensors, isMatched) ? std::nullopt : namesOf(source, exported);
    if (!names)
        return std::nullopt;
    std::unordered_map<std::string, std::string> ownNames;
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
                ownNames.emplace(names->of(alias), alias);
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
    }
    std::ranges::move(stacks, std::back_inserter(layout.tensors));
    return layout;
}

} // namespace shardscope::consolidated
