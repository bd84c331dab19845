#include "engine/formats/megatron/ranks.h"

#include "engine/models/tensor_slices.h"
#include "engine/support/text.h"

namespace shardscope::megatron {

Rank Rank::at(const Degrees& degrees, int pp, int inStage) {
    return {pp, inStage, inStage % degrees.tp, inStage % degrees.expertTp, inStage / degrees.expertTp % degrees.ep};
}

std::vector<Rank> savingRanksOf(const Degrees& degrees) {
    if (degrees.expertTp > degrees.tp)
        refuse("experts on {} tensor ranks do not fit the `torch` format, which has files for {}", degrees.expertTp,
               degrees.tp);
    std::vector<Rank> ranks;
    for (int pp = 0; pp < degrees.pp; ++pp)
        for (int inStage = 0; inStage < std::max(degrees.tp, degrees.expertTp * degrees.ep); ++inStage)
            ranks.push_back(Rank::at(degrees, pp, inStage));
    return ranks;
}

std::string folderOf(const Rank& rank, const Degrees& degrees) {
    return fmt::format("mp_rank_{:02}{}{}", rank.tp, degrees.pp > 1 ? fmt::format("_{:03}", rank.pp) : "",
                       degrees.ep > 1 ? fmt::format("_{:03}", rank.ep) : "");
}

Cutter::Cutter(const std::vector<const Tensor*>& tensors, const Degrees& degrees, const LayerImpl& impl,
               const std::string& rules)
    : m_degrees(degrees),
      m_rules(py::makeDict({{"transformer_impl", impl.cutsLatents ? "local" : ""}}), rules, tensors) {}

int Cutter::degreeOf(const Tensor& tensor) const {
    return tensor.name.find(".local_experts.") == std::string::npos ? m_degrees.tp : m_degrees.expertTp;
}

Split Cutter::splitOf(const Tensor& tensor) const {
    if (isVocabulary(tensor.name))
        return {.kind = SplitKind::Axis, .vocabulary = true};
    return degreeOf(tensor) == 1 || isBuffer(tensor.name) ? Split{SplitKind::Replicated}
                                                          : m_rules.ruleFor(tensor).split;
}

std::vector<SlicePtr> Cutter::slicesOf(const Tensor& full, const Split& split, std::optional<Index> rows) const {
    if (split.kind == SplitKind::Unknown)
        refuse("no split rule says how tensor parallelism divides {}; --rules can give one", full.name);
    const Index own = full.shape.empty() ? 0 : full.shape.front();
    return cutTensor(full, split, degreeOf(full), isVocabulary(full.name) ? rows.value_or(own) : own).slices;
}

RankContents::RankContents(const std::vector<const Tensor*>& tensors, const Degrees& degrees, const LayerImpl& impl,
                           const std::string& rules, std::optional<Index> vocabularyRows)
    : m_degrees(degrees) {
    const Speller speller(tensors);
    const Cutter cutter(tensors, degrees, impl, rules);
    std::map<std::array<Index, 6>, Member> members;
    for (const Tensor* tensor : tensors) {
        const std::string name = speller.nameIn(impl, tensor->name);
        const auto place = placeInModel(name, impl);
        if (!place || (*place)[1] >= std::ssize(tensors))
            refuse("the place of {} in Megatron's model is not known", tensor->name);
        Member member{tensor, name, NumberedName::of(name).expert,
                      cutter.slicesOf(*tensor, cutter.splitOf(*tensor), vocabularyRows)};
        m_experts = std::max(m_experts, member.expert.value_or(-1) + 1);
        if (!members.emplace(*place, std::move(member)).second)
            refuse("{} and {} name the same tensor", tensor->name, members.at(*place).tensor->name);
    }
    for (auto& [place, member] : members) {
        const bool isInLayer = member.name.starts_with(decoderLayers);
        if (isInLayer)
            m_layers.resize(place[1] + 1);
        (isInLayer                               ? m_layers.back()
         : member.name.starts_with("embedding.") ? m_before
                                                 : m_after)
            .push_back(std::move(member));
    }
    if (m_before.empty() || m_before.front().name != embeddingName)
        refuse("the model has no {}", embeddingName);
    if (m_experts % degrees.ep != 0)
        refuse("an expert-parallel size of {} does not divide the {}", degrees.ep, counted(m_experts, "expert"));
}

std::vector<Held> RankContents::heldBy(const Rank& rank, const ModelChunk& chunk) const {
    std::vector<Held> held;
    const auto add = [&](const std::vector<Member>& members) {
        for (const Member& member : members)
            if (!member.expert || *member.expert / (m_experts / m_degrees.ep) == rank.ep)
                held.push_back({member.tensor, member.slices[member.expert ? rank.expertTp : rank.tp], member.name,
                                member.expert.has_value()});
    };
    const bool sharesEmbedding =
        chunk.isFirst != chunk.isLast && std::ranges::count(m_after, headName, &Member::name) == 0;
    if (chunk.isFirst) {
        add(m_before);
        held.front().isShared = sharesEmbedding;
    }
    for (Index layer = chunk.layers.begin; layer < chunk.layers.end; ++layer)
        add(m_layers.at(layer));
    if (chunk.isLast)
        add(m_after);
    if (chunk.isLast && sharesEmbedding)
        held.push_back({m_before.front().tensor, m_before.front().slices[rank.tp], std::string(headName), false, true});
    return held;
}

void addPart(Tensor& tensor, std::string_view role, DType dtype, Part part) {
    Content& content = tensor.content(role, dtype);
    if (content.dtype != dtype)
        refuse("{} ({}) is {} on one rank and {} on another", tensor.name, role, nameOf(content.dtype), nameOf(dtype));
    const auto lacking = std::ranges::partition_point(content.replicas, [&](const Replica& replica) {
        return std::ranges::count(replica, part.slice, &Part::slice) > 0;
    });
    (lacking == content.replicas.end() ? content.replicas.emplace_back() : *lacking).push_back(std::move(part));
}

} // namespace shardscope::megatron
