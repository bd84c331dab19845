// This turns the user's parameter groups into the optimizer's: expert groups, round robin and ZeRO-3's sub-groups.

#include "engine/formats/common/state_dict.h"
#include "engine/formats/deepspeed/writer/target_run.h"
#include "engine/support/text.h"

#include <numeric>
#include <span>

namespace shardscope::deepspeed {
namespace {

constexpr Index defaultSubGroupSize = 1'000'000'000;
constexpr Index defaultMaxGroupSize = 178'956'971;

/// A piece ends before the parameter that would take it over the limit.
std::vector<std::size_t> expertPieceEnds(const std::vector<Local>& members, Index limit) {
    std::vector<std::size_t> ends;
    Index size = 0;
    for (std::size_t i = 0; i < members.size(); ++i) {
        if (i > 0 && size + members[i].count() > limit) {
            ends.push_back(i);
            size = 0;
        }
        size += members[i].count();
    }
    ends.push_back(members.size());
    return ends;
}

/// A sub-group ends after the parameter that brings one rank's share up to the limit.
std::vector<std::size_t> subGroupEnds(std::span<const Local> members, Index limit, int ranks) {
    const auto addShare = [&](Index sum, const Local& member) { return sum + ceilDiv(member.count(), ranks); };
    const bool staysUncut = std::accumulate(members.begin(), members.end(), Index{0}, addShare) <= limit;
    std::vector<std::size_t> ends;
    Index size = 0;
    for (std::size_t i = 0; i < members.size(); ++i) {
        size = addShare(size, members[i]);
        if ((size >= limit && !staysUncut) || i + 1 == members.size()) {
            ends.push_back(i + 1);
            size = 0;
        }
    }
    return ends;
}

bool holds(const std::optional<Range>& range, Index value) {
    return !range || (value >= range->begin && value < range->end);
}

} // namespace

void TargetRun::findExperts() {
    for (const Tensor& tensor : source.tensors) {
        if (const std::optional<ExpertName> expert = expertNameOf(tensor.name)) {
            ExpertLayer& layer = expertLayers[expert->layer];
            const auto own = saved.expertDegrees.find(expert->layer);
            layer = {std::max(layer.experts, expert->number + 1),
                     own == saved.expertDegrees.end() || builder.reshape.ep || universal ? topology.ep : own->second};
        }
    }
    if (expertLayers.empty() && !autoEp && topology.ep > 1)
        refuse("--ep {} needs DeepSpeed MoE layers or the stacked experts of transformers, and the model has none",
               topology.ep);
    if (expertLayers.empty())
        return;
    const bool hasState =
        std::ranges::any_of(source.tensors, [](const Tensor& t) { return t.kind == TensorKind::Trainable; });
    if (!universal && (topology.zeroStage == 3 || (topology.zeroStage == 0 && hasState)))
        refuse("a model with experts is written for ZeRO stage 1 or 2; give --zero-stage 1 or 2");
    // Without tensor ranks the files do not tell whether experts would be cut, but Megatron's settings do.
    const bool cutsExperts = source.topology.tp > 1
                                 ? !saved.expertsSpanTensorRanks
                                 : source.state.other["args"]["enable_expert_tensor_parallelism"].truth();
    expertsSpanTensorRanks = topology.tp > 1 && !cutsExperts;
    const int across = expertsSpanTensorRanks ? topology.tp : 1;
    for (const auto& [name, layer] : expertLayers) {
        if (layer.experts % layer.ep != 0)
            refuse("an expert-parallel size of {} does not divide the {} experts of {}", layer.ep, layer.experts, name);
        if (layer.ep % across != 0 || (across > 1 && topology.dataBeforeExperts))
            refuse("experts that are not cut by tensor parallelism need an --ep that is a multiple of --tp {}, in the "
                   "default rank order",
                   topology.tp);
        if (topology.dp % (layer.ep / across) != 0)
            refuse("an expert-parallel size of {} does not divide {}; give another --ep or --dp", layer.ep,
                   counted(topology.dp * across, "rank"));
    }
}

int TargetRun::expertDegreeOf(const Tensor& tensor) const {
    const std::optional<ExpertName> expert = expertNameOf(tensor.name);
    return expert ? expertLayers.at(expert->layer).ep : holdsStackedExperts(tensor) ? topology.ep : 0;
}

std::vector<std::pair<int, int>> TargetRun::groupOrder() const {
    std::vector<std::pair<int, int>> order;
    for (int group = 0; group < std::ssize(groups); ++group)
        order.emplace_back(group, 0);
    for (int group = 0; group < std::ssize(groups); ++group) {
        std::set<int> degrees;
        for (const std::size_t member : groups[group].members)
            if (const int degree = expertDegreeOf(source.tensors[member]); degree > 0)
                degrees.insert(degree);
        for (const int degree : degrees)
            order.emplace_back(group, degree);
    }
    // The source's own order stays where it still applies: users can make expert groups by hand.
    std::vector<std::pair<int, int>> own = saved.groupOrder;
    for (auto& [group, degree] : own)
        degree = degree > 0 && (builder.reshape.ep || universal) ? topology.ep : degree;
    const bool staysAutoEp = autoEp && saved.autoEp && autoEp->sharesGroups == saved.autoEp->sharesGroups;
    if ((!expertLayers.empty() || staysAutoEp) && !own.empty())
        std::ranges::stable_sort(order, {}, [&](const auto& entry) { return std::ranges::find(own, entry); });
    return order;
}

std::vector<std::vector<Local>> TargetRun::membersOf(std::size_t group, int ep, Coordinates at) const {
    const int across = ep > 0 && expertsSpanTensorRanks ? topology.tp : 1;
    std::vector<std::vector<Local>> shares(std::max(ep, 1) / across);
    if (autoEp && ep > 0) {
        std::vector<const Tensor*> stacked;
        for (const std::size_t member : groups[group].members)
            if (holdsStackedExperts(source.tensors[member]))
                stacked.push_back(&source.tensors[member]);
        for (int share = 0; share < ep; ++share)
            shares[share] = expertsOf(stacked, share, ep);
        return shares;
    }
    for (const std::size_t member : groups[group].members) {
        const std::optional<ExpertName> expert = expertNameOf(source.tensors[member].name);
        std::optional<Local> local =
            expertDegreeOf(source.tensors[member]) == ep ? localOf(source.tensors[member], at) : std::nullopt;
        if (!local)
            continue;
        const int each = expert ? expertLayers.at(expert->layer).experts / ep : 1;
        if (expert)
            local->name = expert->with(expert->number % each);
        shares[expert ? expert->number / each / across : 0].push_back(std::move(*local));
    }
    for (const std::vector<Local>& share : shares)
        if (!std::ranges::equal(share, shares.front(),
                                [](const Local& a, const Local& b) { return a.name == b.name && a.shape == b.shape; }))
            refuse("the experts of optimizer group {} differ in their parameters, so they cannot be divided among {} "
                   "ranks",
                   group, ep);
    // A pipeline stage registers its tied layers before the others.
    if (pipeline && topology.pp != source.topology.pp && !isNameless)
        std::ranges::stable_partition(shares.front(),
                                      [](const Local& local) { return !layerNameOf(local.name)->number; });
    return shares;
}

void TargetRun::chooseGroupLimits() {
    const std::optional<Index> configured =
        stepOf(source.state.other["ds_config"]["zero_optimization"]["sub_group_size"]);
    m_subGroupSize = builder.reshape.subGroupSize.value_or(configured.value_or(defaultSubGroupSize));
    if (isStage3() && !builder.reshape.subGroupSize && !configured && !holds(saved.subGroupSizes, m_subGroupSize))
        refuse("the source has sub-groups and does not record their size; give the loading run's --sub-group-size");

    m_maxGroupSize = builder.reshape.maxGroupSize.value_or(defaultMaxGroupSize);
    if (builder.reshape.maxGroupSize || (saved.autoEp && !autoEp) || holds(saved.maxGroupSizes, m_maxGroupSize))
        return;
    // DeepSpeed does not record it, but the source's pieces bound it. That is enough if the bounds cut alike.
    const Range bounds = *saved.maxGroupSizes;
    m_maxGroupSize = bounds.begin;
    for (int pp = 0; pp < topology.pp; ++pp) {
        for (const auto& [group, ep] : groupOrder()) {
            const std::vector<Local> members = ep > 0 ? membersOf(group, ep, {0, 0, pp}).front() : std::vector<Local>();
            if (bounds.empty() || expertPieceEnds(members, bounds.begin) != expertPieceEnds(members, bounds.end - 1))
                refuse("the source's expert groups were cut at a size that it does not record, at least {}; give the "
                       "loading run's --max-group-size",
                       bounds.begin);
        }
    }
}

RankGroups TargetRun::groupsOf(Coordinates at) const {
    RankGroups result;
    for (const auto& [group, ep] : groupOrder()) {
        const std::vector<std::vector<Local>> shares = membersOf(group, ep, at);
        const std::vector<Local>& members = shares.front();
        // The engine drops a group without parameters. A universal checkpoint has one list of groups for all stages.
        const bool keepsEmpty = (groups[group].members.empty() && (isStage3() || !hasShards) && !universal) ||
                                (universal && topology.pp > 1);
        if (members.empty() && !keepsEmpty)
            continue;
        const py::Value& own = groups[group].hyperparameters;
        const bool hasOwnGroups = ep > 0 && !(autoEp && autoEp->sharesGroups);
        const int partitions = topology.dp / static_cast<int>(shares.size());
        std::size_t begin = 0;
        for (const std::size_t pieceEnd :
             hasOwnGroups ? expertPieceEnds(members, m_maxGroupSize) : std::vector{members.size()}) {
            const bool joinsLast = autoEp && autoEp->sharesGroups && !result.origins.empty() &&
                                   std::cmp_equal(result.origins.back(), group);
            if (!joinsLast) {
                result.hyperparameters.push_back(hasOwnGroups ? own.with("name", expertGroupName(ep)).with("moe", true)
                                                              : own);
                result.origins.push_back(group);
            }
            const std::span<const Local> piece = std::span(members).subspan(begin, pieceEnd - begin);
            const std::size_t pieceBegin = begin;
            for (const std::size_t length :
                 isStage3() ? subGroupEnds(piece, m_subGroupSize, partitions) : std::vector{piece.size()}) {
                const std::size_t end = pieceBegin + length;
                FlatGroup& flat = result.flat.emplace_back(FlatGroup{result.hyperparameters.size() - 1});
                for (const std::vector<Local>& share : shares) {
                    flat.shares.emplace_back();
                    for (const std::size_t position : roundRobinOrder(end - begin, m_roundRobin ? partitions : 1))
                        flat.shares.back().push_back(share[begin + position]);
                }
                begin = end;
            }
        }
    }
    return result;
}

} // namespace shardscope::deepspeed
