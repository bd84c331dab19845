#include "engine/models/model_order.h"

#include "engine/edits/tensor_list.h"
#include "engine/models/model_form.h"
#include "engine/models/model_match.h"
#include "engine/support/text.h"

#include <set>
#include <unordered_map>

namespace shardscope {
namespace {

bool isParameter(const Tensor& tensor) {
    return tensor.kind != TensorKind::Buffer && tensor.kind != TensorKind::Frozen && isFloating(tensor.weightType());
}

/// Pairs each saved state with a parameter. The position of the state leads to that of the parameter.
class StateNamer {
public:
    StateNamer(const Layout& layout, const ModelMatch& match) : m_layout(layout), m_groups(layout.state.groups) {
        m_parameters = match.parametersInOrder();
        // PEFT freezes the base model, whose shapes could otherwise be taken for the adapter's.
        const bool hasAdapter =
            std::ranges::any_of(match.entries, [](const auto& each) { return !each.adapter.empty(); });
        std::erase_if(m_parameters, [&](const Tensor* tensor) {
            return !isParameter(*tensor) || (hasAdapter && tensor->name.find(".base_layer.") != std::string::npos);
        });
        for (const Tensor* tensor : match.unknown)
            if (isParameter(*tensor))
                m_unknown.emplace(tensor->shape, tensor);
    }

    std::optional<std::map<std::size_t, std::size_t>> run() {
        std::vector<std::vector<std::size_t>> states(m_groups.size());
        for (std::size_t group = 0; group < m_groups.size(); ++group)
            for (const std::size_t member : m_groups[group].members)
                if (!place(m_layout.tensors[member], group, states[group]))
                    return std::nullopt;
        std::vector<std::size_t> next(m_groups.size());
        for (const Tensor* parameter : m_parameters) {
            const std::optional<std::size_t> group = groupOf(*parameter);
            if (!group)
                continue;
            if (next[*group] == states[*group].size() || m_unknown.contains(parameter->shape))
                return std::nullopt;
            const Tensor& state = m_layout.tensors[states[*group][next[*group]++]];
            if (!state.contents.empty() && state.shape != parameter->shape)
                return std::nullopt;
            m_pairs.emplace(positionOf(state), positionOf(*parameter));
        }
        const bool namesAll = std::ranges::equal(next, states, {}, {}, &std::vector<std::size_t>::size);
        return namesAll ? std::optional(m_pairs) : std::nullopt;
    }

private:
    std::size_t positionOf(const Tensor& tensor) const { return &tensor - m_layout.tensors.data(); }

    /// Which parameter is in which group is known only if no two groups hold the same shape.
    bool place(const Tensor& state, std::size_t group, std::vector<std::size_t>& states) {
        if (state.kind != TensorKind::Nameless)
            return false;
        const bool isUnique =
            m_unknown.count(state.shape) == 1 && std::ranges::count(m_parameters, state.shape, &Tensor::shape) == 0;
        // The family does not place a further head, but a shape that nothing else has does.
        if (isUnique && !state.contents.empty())
            return m_pairs.emplace(positionOf(state), positionOf(*m_unknown.extract(state.shape).mapped())).second;
        states.push_back(positionOf(state));
        m_hasIdle |= state.contents.empty();
        return state.contents.empty() || m_groupOfShape.try_emplace(state.shape, group).first->second == group;
    }

    /// A parameter that never had a gradient has no state to show its shape. Trainers decay the matrices, in group 0.
    std::optional<std::size_t> groupOf(const Tensor& parameter) const {
        if (const auto found = m_groupOfShape.find(parameter.shape); found != m_groupOfShape.end())
            return found->second;
        return m_hasIdle ? std::optional<std::size_t>(m_groups.size() == 2 && parameter.shape.size() < 2)
                         : std::nullopt;
    }

    const Layout& m_layout;
    const std::vector<ParameterGroup>& m_groups;
    std::vector<const Tensor*> m_parameters;
    std::multimap<Shape, const Tensor*> m_unknown;
    std::map<Shape, std::size_t> m_groupOfShape;
    bool m_hasIdle = false;
    std::map<std::size_t, std::size_t> m_pairs;
};

/// A model that transformers has renamed since may also have listed its parameters in another order.
bool mayBeOfOlderOrder(const Model& model) {
    const Json& version = model.config["transformers_version"];
    return !model.family->olderNamesOf.empty() && version.isString() && version.string().starts_with("4.");
}

} // namespace

void nameOptimizerState(Layout& layout) {
    if (std::ranges::count(layout.tensors, TensorKind::Nameless, &Tensor::kind) == 0 || !layout.whole() ||
        !layout.model || !layout.model->spec || mayBeOfOlderOrder(*layout.model))
        return;
    Layout named = isSavedModel(layout) ? inMemoryForm(layout) : layout;
    const std::optional<ModelMatch> match = matchModel(named);
    const auto pairs = match ? StateNamer(named, *match).run() : std::nullopt;
    if (!pairs || pairs->empty())
        return;
    for (const ModelMatch::Entry& entry : match->entries)
        if (entry.tensor && !entry.spec->isBuffer)
            named.tensors[entry.tensor - named.tensors.data()].kind = TensorKind::Frozen;
    attachStates(named, *pairs);
    named.findings.push_back({.severity = Severity::Note,
                              .code = "named_by_model",
                              .message = fmt::format("the optimizer's state was saved by position, and is named by the "
                                                     "order of a {} model's parameters",
                                                     named.model->family->name)});
    layout = std::move(named);
}

void orderAsModel(Layout& layout) {
    const std::optional<ModelMatch> match =
        layout.state.groupEvidence == GroupEvidence::Members ? matchModel(layout) : std::nullopt;
    if (!match)
        return;
    std::unordered_map<std::size_t, std::size_t> places;
    for (const Tensor* tensor : match->parametersInOrder())
        places.emplace(tensor - layout.tensors.data(), places.size());
    // A head that the family does not know is registered after the model that it reads from.
    if (match->unknown.size() == 1 && match->unknown.front()->name.ends_with("score.weight"))
        places.emplace(match->unknown.front() - layout.tensors.data(), places.size());
    const auto placeOf = [&](std::size_t member) { return places.at(member); };
    for (const ParameterGroup& group : layout.state.groups) {
        const std::vector<std::size_t>& members = group.members;
        if (!std::ranges::all_of(members, [&](std::size_t member) { return places.contains(member); }))
            return;
        // FSDP1 lists what is in no layer first, and then the layers. Any other order may be the script's own, unless
        // the Trainer made the optimizer.
        const auto rest = std::ranges::is_sorted_until(members, {}, placeOf);
        if (!std::ranges::is_sorted(rest, members.end(), {}, placeOf) &&
            !(layout.trainer && layout.trainer->kind == TrainerKind::Trainer))
            return;
    }
    for (ParameterGroup& group : layout.state.groups)
        std::ranges::sort(group.members, {}, placeOf);
    layout.state.groupEvidence = GroupEvidence::Order;
}

void groupAllParameters(Layout& layout) {
    const std::optional<ModelMatch> match = layout.state.groups.empty() ? matchModel(layout) : std::nullopt;
    const auto fits = [](const ModelMatch::Entry& entry) {
        return entry.tensor && entry.tensor->shape == entry.spec->shape && entry.tiedCopies.empty() &&
               entry.adapter.empty() && isFloating(entry.tensor->weightType());
    };
    if (!match || !match->unknown.empty() || !std::ranges::all_of(match->entries, fits))
        return;
    ParameterGroup all;
    for (const Tensor* tensor : match->parametersInOrder())
        if (tensor->kind != TensorKind::Frozen)
            all.members.push_back(tensor - layout.tensors.data());
    setGroups(layout, {all});
}

} // namespace shardscope
