// Joins the model-parallel ranks into one model: slices across the tensor axis, layers along the pipeline.

#include "engine/formats/deepspeed/autotp.h"
#include "engine/formats/deepspeed/reader/reading.h"
#include "engine/models/tensor_slices.h"
#include "engine/support/text.h"

#include <unordered_set>

namespace shardscope::deepspeed {
namespace {

/// What is neither trained nor a buffer is frozen, if the checkpoint lists both of those.
void classify(ModelRank& rank, const std::unordered_set<std::string>& buffers) {
    const bool listsAll =
        rank.root["buffer_names"].isSequence() &&
        std::ranges::any_of(rank.table.all(), [](const Tensor& t) { return t.kind == TensorKind::Trainable; });
    for (Tensor& tensor : rank.table.all())
        if (tensor.kind == TensorKind::Unknown)
            tensor.kind = buffers.contains(tensor.name) ? TensorKind::Buffer
                          : listsAll                    ? TensorKind::Frozen
                                                        : TensorKind::Unknown;
}

void classify(Reading& reading) {
    std::unordered_set<std::string> buffers;
    for (const ModelRank& rank : reading.ranks)
        if (rank.root["buffer_names"].isSequence())
            for (const py::Value& name : rank.root["buffer_names"].elements())
                buffers.insert(name.string());
    for (ModelRank& rank : reading.ranks) {
        for (const NamedGroup& group : rank.groups)
            for (const std::string& name : group.members)
                if (Tensor* tensor = rank.table.find(name); tensor && tensor->kind == TensorKind::Unknown)
                    tensor->kind = TensorKind::Trainable;
        classify(rank, buffers);
    }
}

/// Detects a model file of one step beside the shards of another: the counters hint at it, and the values prove it.
void checkModelStep(Reading& reading, ModelRank& rank) {
    LayoutBuilder& builder = reading.builder;
    const std::optional<Index> step = builder.layout.state.step;
    if (!reading.hasShards || !step || rank.groups.empty() || !rank.groups.front().step)
        return;
    const Index saved = *rank.groups.front().step;
    const Index ahead = saved - (*step - stepOf(rank.root["skipped_steps"]).value_or(0));
    if (ahead == 0 || (ahead == 1 && isOlder(rank.root["ds_version"], {0, 13, 2})))
        return;
    for (const Tensor& tensor : rank.table.all()) {
        if (tensor.find(role::master) && tensor.find(role::weight) &&
            builder.roundsTo(tensor, *tensor.find(role::master), *tensor.find(role::weight)) == false)
            return builder.reject(rank.file, FileStatus::Stray, "mixed_step",
                                  fmt::format("is from step {}, and the optimizer files from step {}: their {} differs",
                                              *step, saved, tensor.name));
    }
    // Wrappers that step once when they are built stay one ahead for good.
    if (ahead != 1 && rank.pp == 0 && rank.tp == 0)
        builder.report({.severity = Severity::Warning,
                        .code = "step_mismatch",
                        .message = fmt::format("the model is at step {} and the optimizer at step {}", *step, saved),
                        .advice = "That is right only if one of them was reset, as when fine-tuning. Otherwise the "
                                  "files are of two saves."});
}

/// Earlier releases do not record how AutoTP has cut a model. Unless the run had a plan of its own, the model tells.
void supplyAutoTpInfo(Reading& reading) try {
    Layout& layout = reading.builder.layout;
    const py::Value client = layout.state.other;
    const py::Value& config = client["ds_config"]["tensor_parallel"];
    if (layout.topology.tp == 1 || !isAutoTp(client) || client.find("universal_checkpoint_info") ||
        config["partition_config"].truth() || config["preset_model"].truth())
        return;
    std::vector<const Tensor*> slices;
    for (const Tensor& tensor : reading.ranks.front().table.all())
        slices.push_back(&tensor);
    if (const std::optional<AutoTpPlan> plan = autoTpPlanOf(layout, slices, layout.topology.tp))
        layout.state.other = client.with("universal_checkpoint_info", plan->info);
} catch (const Error&) {
    return; // the slices stay stacked, and the user is asked for rules
}

class Assembler {
public:
    explicit Assembler(Reading& reading)
        : m_reading(reading), m_builder(reading.builder), m_tp(reading.topology().tp), m_files(m_builder.layout),
          m_reader(m_files) {
        const py::Value& client = m_builder.layout.state.other;
        if (m_tp == 1 && m_builder.options.rules.empty() && !client.find("universal_checkpoint_info") &&
            !client.find("checkpoint_info") && !client.find(storedRulesKey))
            return;
        std::vector<const Tensor*> slices;
        for (ModelRank& rank : reading.ranks)
            for (const Tensor& tensor : rank.table.all())
                slices.push_back(&tensor);
        m_rules.emplace(client, m_builder.options.rules, slices);
        if (m_builder.layout.whole()) // or else a rule may be for an unreadable tensor
            m_rules->checkUserRules();
    }

    void run() {
        if (!m_rules && !m_reading.details->pipeline) // one rank holds the entire model
            return std::swap(m_builder.tensors, m_reading.ranks.front().table);
        std::vector<Tensor> tensors;
        for (int stage = 0; stage < m_reading.topology().pp; ++stage)
            joinStage(stage, tensors);
        const auto untied =
            std::ranges::stable_partition(tensors, [&](const Tensor& tensor) { return isTied(tensor); });
        for (Tensor& tensor : joinTiedLayers(
                 m_reading, {std::make_move_iterator(tensors.begin()), std::make_move_iterator(untied.begin())}))
            add(std::move(tensor));
        for (Tensor& tensor : untied)
            add(std::move(tensor));
        if (!m_unknown.empty())
            m_builder.report({.severity = Severity::Warning,
                              .code = std::string(finding::missingRule),
                              .message = fmt::format(
                                  "no split rule joins the tensor-parallel slices of {}, so they are shown stacked",
                                  joinFirst(m_unknown, 3)),
                              .advice = "Give --rules; `merge` prints a rule file to fill in.",
                              .tensors = m_unknown});
        if (m_isPadded)
            m_builder.report(
                {.severity = Severity::Warning,
                 .code = "vocabulary_size_unknown",
                 .message =
                     R"(the size of the vocabulary is not recorded, so its padding rows are kept; "vocabulary_size" in --rules removes them)"});
    }

private:
    bool isTied(const Tensor& tensor) const {
        const std::optional<LayerName> name = m_reading.details->pipeline ? layerNameOf(tensor.name) : std::nullopt;
        return name && !name->tie.empty();
    }

    std::vector<const Tensor*> slicesOf(int stage, const std::string& name) const {
        std::vector<const Tensor*> slices;
        for (int tp = 0; tp < m_tp; ++tp)
            if (const Tensor* slice = m_reading.ranks[stage * m_tp + tp].table.find(name))
                slices.push_back(slice);
        return slices;
    }

    /// A bias is cut with the rows of its weight, even while it is all zeros.
    bool followsItsWeight(int stage, const Tensor& bias) {
        constexpr std::string_view suffix = "bias";
        if (!bias.name.ends_with(suffix) || bias.shape.size() != 1)
            return false;
        const std::vector<const Tensor*> weight =
            slicesOf(stage, bias.name.substr(0, bias.name.size() - suffix.size()) + "weight");
        if (weight.empty() || weight.front()->shape.size() < 2 || weight.front()->shape.front() != bias.shape.front())
            return false;
        const Split split = provenRule(stage, weight).split;
        return split.kind == SplitKind::Axis && split.axis == 0;
    }

    /// A rule that the checkpoint does not declare holds only if the values do not look like copies.
    SplitRule provenRule(int stage, const std::vector<const Tensor*>& slices) {
        using Basis = SplitRule::Basis;
        const Tensor& first = *slices.front();
        SplitRule rule = m_rules->ruleFor(first);
        if (rule.split.kind != SplitKind::Axis || rule.basis == Basis::Declared || slices.size() < 2)
            return rule;
        // A family's names mean the same in every layer, so one layer speaks for the others.
        const std::string pattern = rule.basis == Basis::Convention ? patternFor(first.name) : "";
        if (m_provenPatterns.contains(pattern))
            return rule;
        const Likeness likeness = likenessOf(slices, m_reader);
        if (likeness == Likeness::Equal && rule.basis == Basis::User)
            refuse(R"(--rules joins {} as slices, but its tensor-parallel ranks hold the same values. Give it )"
                   R"("split": "replicated", or "equal_slices": true if they really are slices)",
                   first.name);
        if (likeness == Likeness::Equal ||
            (likeness == Likeness::Close && rule.basis == Basis::Implied && !followsItsWeight(stage, first))) {
            m_reading.details->possibleCopies.insert(first.name);
            return {};
        }
        if (likeness == Likeness::Distinct && !pattern.empty())
            m_provenPatterns.insert(pattern);
        return rule;
    }

    void joinStage(int stage, std::vector<Tensor>& tensors) {
        if (!m_rules) // and so there is one tensor rank
            return void(std::ranges::move(m_reading.ranks[stage].table.all(), std::back_inserter(tensors)));
        std::unordered_set<std::string_view> seen;
        for (int tp = 0; tp < m_tp; ++tp) {
            for (const Tensor& first : m_reading.ranks[stage * m_tp + tp].table.all()) {
                if (seen.insert(first.name).second)
                    tensors.push_back(join(stage, slicesOf(stage, first.name)));
            }
        }
    }

    Tensor join(int stage, const std::vector<const Tensor*>& slices) {
        const Tensor& first = *slices.front();
        const bool isOnOneRank = first.kind == TensorKind::Nameless ||
                                 (m_reading.details->autoEp && m_reading.details->autoEp->namesExperts(first.name)) ||
                                 (m_reading.details->expertsSpanTensorRanks && expertNameOf(first.name));
        if (isOnOneRank && slices.size() == 1)
            return first;
        if (std::ssize(slices) != m_tp && m_builder.layout.whole())
            m_builder.report(
                {.code = "gap",
                 .message = fmt::format("{} is on {} of the {} tensor-parallel ranks", first.name, slices.size(), m_tp),
                 .tensors = {first.name}});
        const SplitRule rule = provenRule(stage, slices);
        if (m_tp == 1 && !(rule.split.vocabulary && rule.split.kind != SplitKind::Unknown))
            return first;
        if (rule.split.kind == SplitKind::Unknown)
            m_unknown.push_back(first.name);
        m_isPadded |= rule.split.vocabulary && !m_rules->vocabularySize();
        return joinSlices(slices, rule, m_rules->vocabularySize());
    }

    void add(Tensor tensor) {
        if (m_builder.tensors.find(tensor.name))
            refuse("two pipeline stages hold a tensor named {}, so its layer is not known", tensor.name);
        const std::vector<std::string> aliases = std::exchange(tensor.aliases, {});
        Tensor& added = m_builder.tensors.obtain(tensor.name, tensor.shape);
        added = std::move(tensor);
        for (const std::string& alias : aliases)
            m_builder.tensors.addAlias(alias, added);
    }

    Reading& m_reading;
    LayoutBuilder& m_builder;
    int m_tp;
    SourceFiles m_files;
    TensorReader m_reader;
    std::optional<SplitRules> m_rules;
    std::unordered_set<std::string> m_provenPatterns;
    std::vector<std::string> m_unknown;
    bool m_isPadded = false;
};

/// A stage drops the groups that it has no parameter of, so groups are matched by their hyperparameters.
std::vector<NamedGroup> mergeGroups(const std::deque<ModelRank>& ranks) {
    std::vector<NamedGroup> merged =
        std::ranges::max_element(ranks, {}, [](const ModelRank& rank) { return rank.groups.size(); })->groups;
    for (NamedGroup& group : merged)
        group.members.clear();
    for (const ModelRank& rank : ranks) {
        std::set<std::size_t> taken;
        for (const NamedGroup& group : rank.groups) {
            const Json settings = py::describe(group.hyperparameters);
            std::size_t index = 0;
            while (index < merged.size() &&
                   (taken.contains(index) || !(py::describe(merged[index].hyperparameters) == settings)))
                ++index;
            if (index == merged.size())
                merged.push_back({group.hyperparameters, group.step});
            taken.insert(index);
            merged[index].members.insert(merged[index].members.end(), group.members.begin(), group.members.end());
        }
    }
    return merged;
}

/// Puts experts after the dense parameters, by layer and then by number, as a model that held them all would.
void orderExperts(NamedGroup& group) {
    if (std::ranges::none_of(group.members, [](const std::string& name) { return expertNameOf(name).has_value(); }))
        return;
    std::map<std::string, std::size_t> layers;
    std::vector<std::pair<std::pair<std::size_t, int>, std::string>> keyed;
    for (std::string& name : group.members) {
        const std::optional<ExpertName> expert = expertNameOf(name);
        const std::size_t layer = expert ? layers.try_emplace(expert->layer, layers.size() + 1).first->second : 0;
        keyed.emplace_back(std::pair(layer, expert ? expert->number : 0), std::move(name));
    }
    std::ranges::stable_sort(keyed, {}, [](const auto& entry) { return entry.first; });
    for (std::size_t i = 0; i < keyed.size(); ++i)
        group.members[i] = std::move(keyed[i].second);
}

} // namespace

void assemble(Reading& reading) {
    classify(reading);
    reportExcludedParameters(reading);
    for (ModelRank& rank : reading.ranks)
        checkModelStep(reading, rank);
    supplyAutoTpInfo(reading);
    Assembler(reading).run();
    std::vector<NamedGroup> groups = mergeGroups(reading.ranks);
    std::ranges::for_each(groups, orderExperts);
    addGroups(reading.builder, groups);
    std::set<std::string> seen;
    std::erase_if(reading.builder.layout.state.moduleExtras,
                  [&](const auto& extra) { return !seen.insert(extra.first.string()).second; });
}

} // namespace shardscope::deepspeed
