#include "engine/models/model_form.h"

#include "engine/edits/tensor_list.h"
#include "engine/layout/tensor_reader.h"
#include "engine/models/model_match.h"

#include <unordered_set>

namespace shardscope {
namespace {

bool startsAlike(const Layout& layout, const Tensor& tensor, const Tensor& copy) {
    const Content* weight = tensor.find(role::weight);
    const Content* other = copy.find(role::weight);
    if (!weight || !other || weight->expression || other->expression || weight->dtype != other->dtype ||
        tensor.shape != copy.shape)
        return false;
    const Range first{0, std::min<Index>(elementsOf(tensor.shape), 4096)};
    std::vector<double> ours(first.size());
    std::vector<double> theirs(first.size());
    SourceFiles files(layout);
    TensorReader reader(files);
    reader.read({tensor, *weight}, first, DType::F64, reinterpret_cast<std::byte*>(ours.data()));
    reader.read({copy, *other}, first, DType::F64, reinterpret_cast<std::byte*>(theirs.data()));
    return std::ranges::equal(std::as_bytes(std::span(ours)), std::as_bytes(std::span(theirs)));
}

/// Appends the positions of the first `count` tensors that are neither in `order` nor gone.
void appendOthers(std::vector<std::size_t>& order, std::unordered_set<std::size_t> gone, std::size_t count) {
    gone.insert(order.begin(), order.end());
    for (std::size_t position = 0; position < count; ++position)
        if (!gone.contains(position))
            order.push_back(position);
}

/// A quantized expert's scales are named after it, and would not follow it into a stack.
std::optional<Tensor> stackOf(const Model& model, const ModelMatch::Entry& entry, const std::string& name) {
    if (entry.matrices.empty() || !entry.adapter.empty() || model.config.find("quantization_config"))
        return std::nullopt;
    std::vector<std::pair<const Tensor*, Box>> matrices;
    for (const ModelMatch::Matrix& matrix : entry.matrices)
        matrices.emplace_back(matrix.tensor, matrix.part.box);
    return stackMatrices(name, entry.spec->shape, matrices);
}

} // namespace

void tieAsInConfig(Layout& layout) {
    const bool hasTies =
        layout.model && layout.model->spec && std::ranges::any_of(layout.model->spec->ties, &Tie::holds);
    const std::optional<ModelMatch> match = hasTies && layout.whole() ? matchModel(layout) : std::nullopt;
    if (!match)
        return;
    std::unordered_set<std::size_t> gone;
    for (const ModelMatch::Entry& entry : match->entries) {
        for (const Tensor* copy : entry.tiedCopies) {
            if (copy->group || copy->contents.size() > 1 || copy->split || !startsAlike(layout, *entry.tensor, *copy))
                continue;
            addTiedCopy(layout.tensors[entry.tensor - layout.tensors.data()], *copy);
            gone.insert(copy - layout.tensors.data());
        }
    }
    std::vector<std::size_t> order;
    appendOthers(order, gone, layout.tensors.size());
    keepTensors(layout, order);
}

bool isSavedModel(const Layout& layout) {
    return (layout.format == "safetensors" || layout.format == "torch" || layout.format == "plain") &&
           std::ranges::none_of(layout.tensors,
                                [](const Tensor& t) { return t.group && t.kind != TensorKind::Nameless; });
}

Layout inMemoryForm(Layout layout) {
    const std::optional<ModelMatch> match = matchModel(layout);
    // Only a bare model with a head is known to be the one whose names the family lists.
    if (!match || !match->prefix.empty() || !layout.model->spec->settings["generates"].boolean())
        return layout;
    const std::size_t count = layout.tensors.size();
    const auto positionOf = [&](const Tensor* tensor) -> std::size_t { return tensor - layout.tensors.data(); };
    std::vector<std::size_t> order;
    std::unordered_set<std::size_t> gone;
    std::vector<Tensor> stacks;
    for (const ModelMatch::Entry& entry : match->entries) {
        const ParameterSpec& spec = *entry.spec;
        if (std::optional<Tensor> stack = stackOf(*layout.model, entry, spec.name)) {
            for (const ModelMatch::Matrix& matrix : entry.matrices)
                gone.insert(positionOf(matrix.tensor));
            order.push_back(count + stacks.size());
            stacks.push_back(std::move(*stack));
        } else if (entry.tensor && gone.insert(positionOf(entry.tensor)).second) {
            Tensor& tensor = layout.tensors[order.emplace_back(positionOf(entry.tensor))];
            tensor.name = spec.name;
            tensor.aliases = entry.tiedCopies.empty() && !spec.aliases.empty() ? spec.aliases : tensor.aliases;
            tensor.kind = spec.isBuffer ? TensorKind::Buffer : tensor.kind;
        }
    }
    for (const Tensor* tensor : match->recomputed) {
        gone.insert(positionOf(tensor));
        for (const Content& content : tensor->contents)
            markRedundant(layout, content);
    }
    appendOthers(order, gone, count);
    std::ranges::move(stacks, std::back_inserter(layout.tensors));
    keepTensors(layout, order);
    return layout;
}

} // namespace shardscope
