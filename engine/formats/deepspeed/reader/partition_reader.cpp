// Cuts the flat vectors of one model-parallel rank into its parameters, and recovers the user's groups.

#include "engine/formats/deepspeed/muon.h"
#include "engine/formats/deepspeed/reader/reading.h"
#include "engine/support/text.h"

#include <limits>

namespace shardscope::deepspeed {
namespace {

constexpr Index unbounded = std::numeric_limits<Index>::max();

/// A group as the optimizer has it: a ZeRO-3 sub-group, a dense group, or a capped piece of the experts.
struct FlatGroup {
    /// The members are in flat order, with local expert numbers.
    NamedShapes members;
    /// This indexes `param_groups`.
    std::size_t saved = 0;
    py::Value hyperparameters = py::makeDict();
    /// The expert degree is 0 for a dense group.
    int ep = 0;
};

Index totalOf(const NamedShapes& members, Index partitions = 1) {
    Index total = 0;
    for (const auto& [name, shape] : members)
        total = checkedAdd(total, ceilDiv(elementsOf(shape), partitions));
    return total;
}

void narrow(std::optional<Range>& known, Range range) {
    known = intersect(known.value_or(Range{1, unbounded}), range);
}

class PartitionReader {
public:
    PartitionReader(Reading& reading, ModelRank& rank)
        : m_reading(reading), m_builder(reading.builder), m_details(*reading.details), m_topology(reading.topology()),
          m_rank(rank) {
        const auto intact =
            std::ranges::find_if(rank.shards, [&](const Shard& shard) { return m_builder.isIntact(shard.file); });
        m_reference = intact == rank.shards.end() ? nullptr : &*intact;
    }

    void run() {
        m_groups = flatGroups();
        if (m_reference && m_groups.size() != m_reference->partitions.size())
            return;
        for (const FlatGroup& group : m_groups)
            for (const auto& [name, shape] : group.members)
                if (const std::optional<ExpertName> expert = group.ep > 0 ? expertNameOf(name) : std::nullopt)
                    m_localExperts[expert->layer] = std::max(m_localExperts[expert->layer], expert->number + 1);
        for (std::size_t index = 0; index < m_groups.size(); ++index)
            for (const auto& [expertRank, owners] : ownersOf(m_groups[index]))
                attach(index, tensorsOf(m_groups[index], expertRank), owners);
        undoRoundRobin();
        recoverUserGroups();
        for (const std::string& role : m_opaque)
            reportUnread(
                fmt::format("the optimizer's {}, which does not follow the parameters element by element", role));
    }

private:
    using Owners = std::vector<const Shard*>;

    void reportUnread(std::string message) const {
        if (std::ranges::find(m_builder.layout.findings, message, &Finding::message) == m_builder.layout.findings.end())
            m_builder.report({.severity = Severity::Warning,
                              .code = std::string(finding::unreadState),
                              .message = std::move(message)});
    }

    std::vector<FlatGroup> flatGroups() {
        std::vector<NamedShapes> shapes = parameterShapesOf(m_rank);
        const std::size_t count = m_reference ? m_reference->partitions.size() : shapes.size();
        if (m_rank.optimizer["param_shapes"].isMapping() && count > 1)
            shapes = divideAmongGroups(shapes.front());
        std::vector<FlatGroup> groups(count);
        const py::List saved = parameterGroupsOf(wrapperStateOf(m_reading, m_rank));
        for (std::size_t index = 0; index < count; ++index)
            groups[index].saved = saved.size() + index;
        for (std::size_t index = 0; index < saved.size(); ++index)
            for (const py::Value& position : saved[index].at("params").elements())
                if (position.integer() >= 0 && std::cmp_less(position.integer(), count))
                    groups[position.integer()] = {{}, index, saved[index].without({"params"})};
        for (std::size_t index = 0; index < count; ++index) {
            const std::string first =
                index < shapes.size() && !shapes[index].empty() ? shapes[index].front().first : "";
            if (m_details.autoEp)
                groups[index].ep = m_details.autoEp->namesExperts(first) ? m_topology.ep : 0;
            else if (groups[index].hyperparameters["moe"].truth() || expertNameOf(first))
                groups[index].ep = expertDegreeOf(groups[index], index);
        }
        if (shapes.empty() && m_reference && !m_rank.root.isNone())
            return withMappedMembers(std::move(groups));
        if (shapes.size() != count && !m_rank.root.isNone())
            refuse("it lists the parameters of {}, and the optimizer files hold {}",
                   counted(std::ssize(shapes), "group"), count);
        groups.resize(shapes.size());
        for (std::size_t index = 0; index < shapes.size(); ++index)
            groups[index].members = std::move(shapes[index]);
        return groups;
    }

    int expertDegreeOf(const FlatGroup& group, std::size_t index) const {
        const py::Value& name = group.hyperparameters["name"];
        if (const auto numbers = name.isString() ? matchNumbers(name.string(), "ep_size_{}") : std::nullopt;
            numbers && numbers->front() > 0)
            return numbers->front();
        const Index count = m_reference && index < m_reference->partitionCounts.size()
                                ? m_reference->partitionCounts[index]
                                : m_topology.dp;
        return static_cast<int>(std::max<Index>(m_topology.dp / std::max<Index>(count, 1), 1));
    }

    /// Up to 0.5.3, one dict lists all groups' parameters.
    std::vector<NamedShapes> divideAmongGroups(const NamedShapes& all) const {
        std::vector<NamedShapes> groups(m_reference->partitions.size());
        auto next = all.begin();
        for (std::size_t index = 0; index < groups.size(); ++index) {
            const Index stored = m_reference->partitions[index].vectors.front().count;
            Index room = m_reading.stage3 ? stored : 0;
            for (const Shard& shard : m_reading.stage3 ? std::vector<Shard>() : m_rank.shards)
                room += index < shard.partitions.size() ? shard.partitions[index].vectors.front().count : stored;
            for (; next != all.end() && (room -= totalOf({*next}, m_reading.stage3 ? m_topology.dp : 1)) >= 0; ++next)
                groups[index].push_back(*next);
        }
        if (next != all.end())
            refuse("the optimizer files have no room for {}", next->first);
        return groups;
    }

    /// Checkpoints with experts had no `param_shapes` before 0.19.3. Their mappings give the user's order.
    std::vector<FlatGroup> withMappedMembers(std::vector<FlatGroup> groups) {
        m_details.roundRobin = m_reading.zeroConfig()["round_robin_gradients"].truth() && !m_details.bf16Optimizer;
        for (std::size_t index = 0; index < groups.size(); ++index) {
            const auto owners = ownersOf(groups[index]);
            NamedShapes members;
            for (const Shard* shard : owners.empty() ? Owners() : owners.front().second) {
                if (!m_builder.isIntact(shard->file) || index >= shard->partitions.size())
                    return {};
                for (const std::string& name : shard->partitions[index].mapped)
                    if (members.empty() || members.back().first != name)
                        members.emplace_back(name, shapeOfLocal(name));
            }
            if (members.empty()) {
                reportUnread(
                    "the fp32 masters and optimizer state, whose parameters this release of DeepSpeed does not name");
                return {};
            }
            for (const std::size_t position :
                 roundRobinOrder(members.size(), m_details.roundRobin ? owners.front().second.size() : 1))
                groups[index].members.push_back(members[position]);
        }
        return groups;
    }

    Shape shapeOfLocal(const std::string& name) const {
        for (int tp = 0; tp < m_topology.tp; ++tp) // experts that span the tensor ranks have their files on one
            if (const Tensor* tensor =
                    m_reading.ranks[m_rank.pp * m_topology.tp + (m_rank.tp + tp) % m_topology.tp].table.find(name))
                return tensor->shape;
        refuse("the optimizer holds {}, which is not in the model", name);
    }

    /// Lists the files that partition each share of the experts, or a dense group, in order.
    std::vector<std::pair<int, Owners>> ownersOf(const FlatGroup& group) const {
        if (m_details.autoEp && group.ep > 0 && (m_reading.universal || m_topology.tp > 1))
            return ownersAmongAllRanks(group);
        const int across = group.ep > 0 && m_details.expertsSpanTensorRanks ? m_topology.tp : 1;
        Topology topology = m_topology;
        topology.ep = std::max(group.ep, 1) / across;
        if (std::max(group.ep, 1) % across != 0 || (across > 1 && topology.dataBeforeExperts)) {
            reportUnread("the optimizer state of experts that is partitioned across tensor-parallel ranks");
            return {};
        }
        if (topology.dp % topology.ep != 0)
            refuse("its expert-parallel size {} does not divide its {} data-parallel ranks", group.ep, topology.dp);
        std::vector<std::pair<int, Owners>> owners(topology.ep);
        for (int share = 0; share < topology.ep; ++share)
            owners[share].first = share * across + m_rank.tp % across;
        for (int dp = 0; dp < std::ssize(m_rank.shards); ++dp)
            owners[topology.expertRankOf(dp)].second.push_back(&m_rank.shards[dp]);
        return owners;
    }

    /// AutoEP spreads its experts over the data and tensor ranks alike, so the first tensor rank reads them for all. A
    /// universal checkpoint has them in one share.
    std::vector<std::pair<int, Owners>> ownersAmongAllRanks(const FlatGroup& group) const {
        std::vector<std::pair<int, Owners>> owners;
        for (int share = 0; m_rank.tp == 0 && share < (m_reading.universal ? 1 : group.ep); ++share) {
            Owners& holders = owners.emplace_back(share, Owners()).second;
            for (int rank = share; m_reading.hasShards && rank < m_topology.ranks(); rank += group.ep)
                holders.push_back(&m_reading.ranks[rank % m_topology.tp].shards[rank / m_topology.tp]);
        }
        return owners;
    }

    std::string globalName(const FlatGroup& group, const std::string& name, int expertRank) const {
        if (m_details.autoEp)
            return shareName(name, expertRank);
        const std::optional<ExpertName> expert = group.ep > 0 ? expertNameOf(name) : std::nullopt;
        if (group.ep > 1 && !expert)
            refuse("its expert group holds {}, whose name has no expert number", name);
        return expert ? expert->with(static_cast<int>(std::min<Index>(
                            Index{expertRank} * m_localExperts.at(expert->layer) + expert->number, 1 << 30)))
                      : name;
    }

    std::vector<Tensor*> tensorsOf(const FlatGroup& group, int expertRank) {
        std::vector<Tensor*> tensors;
        for (auto [name, shape] : group.members) {
            if (m_details.autoEp && m_reading.universal && group.ep > 0 && !shape.empty())
                shape.front() = checkedMultiply(shape.front(), group.ep);
            tensors.push_back(&m_rank.table.obtain(globalName(group, name, expertRank), shape));
            if (std::exchange(tensors.back()->kind, TensorKind::Trainable) == TensorKind::Trainable)
                refuse("it lists {} twice", name);
        }
        return tensors;
    }

    /// Every rank holds `size` elements, or at least those that are no padding.
    Index partitionSize(Index total, Index partitions) const {
        const Index alignment = isOlder(m_rank.root["ds_version"], {0, 5, 2}) ? 1 : 2;
        return roundUp(total, alignment * partitions) / partitions;
    }

    static const FlatVector* vectorOf(const Shard& shard, std::size_t index, std::string_view role) {
        if (index >= shard.partitions.size())
            return nullptr;
        const std::vector<FlatVector>& vectors = shard.partitions[index].vectors;
        const auto found = std::ranges::find(vectors, role, &FlatVector::role);
        return found == vectors.end() ? nullptr : &*found;
    }

    bool holdsFullMatrices(std::size_t index, const FlatVector& like, const Owners& owners, Index size) const {
        return !m_reading.stage3 && isMuonMomentum(m_groups[index].hyperparameters, like.role) &&
               std::ranges::any_of(owners, [&](const Shard* owner) {
                   const FlatVector* vector = vectorOf(*owner, index, like.role);
                   return vector && vector->count != size;
               });
    }

    /// Each element is read from the rank that updates it: some releases reduce the gradient only there.
    std::shared_ptr<Shards> shardsOfFullMatrices(std::size_t index, const FlatVector& like, const Owners& owners,
                                                 Index size) {
        std::vector<Index> starts{0};
        for (const auto& [name, shape] : m_groups[index].members)
            starts.push_back(starts.back() + elementsOf(shape));
        auto shards = std::make_shared<Shards>();
        for (const Shard* owner : owners) {
            const Index begin = std::ssize(*shards) * size;
            const Range held = fullMatricesIn(starts, {begin, begin + size});
            const FlatVector* vector = vectorOf(*owner, index, like.role);
            shards->push_back({owner->file});
            if (!m_builder.isIntact(owner->file) || held.empty())
                continue;
            if (vector && vector->dtype == like.dtype && vector->count == held.size()) {
                m_builder.markPadded(shards->back() = vector->address);
                shards->back().element += begin - held.begin;
            } else {
                rejectMisfit(*owner, index, like, vector, held.size());
            }
        }
        return shards;
    }

    void rejectMisfit(const Shard& owner, std::size_t index, const FlatVector& like, const FlatVector* found,
                      Index expected) const {
        m_builder.reject(
            owner.file, FileStatus::Stray, "stray_shard",
            fmt::format("does not fit the model file: its {} of group {} has {} elements, where {} are expected",
                        like.role, index, found ? found->count : 0, expected));
    }

    std::shared_ptr<Shards> shardsOf(std::size_t index, const FlatVector& like, const Owners& owners, Index size,
                                     Index total) {
        if (holdsFullMatrices(index, like, owners, size))
            return shardsOfFullMatrices(index, like, owners, size);
        auto shards = std::make_shared<Shards>();
        for (const Shard* owner : owners) {
            const Index needed =
                m_reading.stage3 ? size : std::clamp<Index>(total - std::ssize(*shards) * size, 0, size);
            shards->push_back({owner->file});
            if (!m_builder.isIntact(owner->file))
                continue;
            const FlatVector* vector = vectorOf(*owner, index, like.role);
            const bool mayBeHalfTrimmed = isOlder(m_rank.root["ds_version"], {0, 6, 8});
            if (vector && vector->dtype == like.dtype &&
                (vector->count == size || vector->count == needed ||
                 (mayBeHalfTrimmed && vector->count > needed && vector->count < size)))
                m_builder.markPadded(shards->back() = vector->address);
            else if (vector || needed > 0)
                rejectMisfit(*owner, index, like, vector, size);
        }
        return shards;
    }

    void attach(std::size_t index, const std::vector<Tensor*>& tensors, const Owners& owners) {
        if (owners.empty())
            return;
        const Index partitions = std::ssize(owners);
        const Index total = totalOf(m_groups[index].members);
        const Index size =
            m_reading.stage3 ? totalOf(m_groups[index].members, partitions) : partitionSize(total, partitions);
        const Partition reference =
            m_reference ? m_reference->partitions[index] : Partition{{{std::string(role::master)}}};
        // Block-wise 8-bit state has vectors of other lengths, and none of it means anything when cut anew.
        const bool isElementwise = std::ranges::all_of(reference.vectors, [&](const FlatVector& vector) {
            return isFloating(vector.dtype) && (vector.count == reference.vectors.front().count ||
                                                vector.count == size || holdsFullMatrices(index, vector, owners, size));
        });
        for (const FlatVector& vector : reference.vectors) {
            if (!isElementwise && vector.role != role::master) {
                m_opaque.insert(vector.role);
                continue;
            }
            const std::shared_ptr<Shards> shards = shardsOf(index, vector, owners, size, total);
            Index start = 0;
            for (Tensor* tensor : tensors) {
                const Index count = elementsOf(tensor->shape);
                addFull(*tensor, vector.role, vector.dtype,
                        m_reading.stage3 ? Placement::splitEvenly(count, shards, start)
                                         : Placement::inFlatGroup(count, shards, size, start));
                start += m_reading.stage3 ? ceilDiv(count, partitions) : count;
                tensor->scalars = reference.scalars;
            }
        }
    }

    std::size_t positionOf(const std::string& name) const {
        return m_rank.table.find(name) ? m_rank.table.indexOf(name) : 0;
    }

    NamedShapes unshuffled(const FlatGroup& group) const {
        const bool spans = group.ep > 0 && (m_details.expertsSpanTensorRanks || m_details.autoEp);
        const Index ranks = Index{m_topology.dp} * (spans ? m_topology.tp : 1);
        const std::vector<std::size_t> order =
            roundRobinOrder(group.members.size(), std::max<Index>(ranks / std::max(group.ep, 1), 1));
        NamedShapes members(order.size());
        for (std::size_t place = 0; place < order.size(); ++place)
            members[order[place]] = group.members[place];
        return members;
    }

    void undoRoundRobin() {
        if (m_details.bf16Optimizer || (m_topology.zeroStage != 1 && m_topology.zeroStage != 2))
            return;
        // A config that was given as a path is saved as that path. The model's own order then tells.
        const auto inModelOrder = [&](const NamedShapes& members) {
            return std::ranges::is_sorted(members, {}, [&](const auto& member) { return positionOf(member.first); });
        };
        m_details.roundRobin |= m_reading.head["ds_config"].isMapping()
                                    ? m_reading.zeroConfig()["round_robin_gradients"].truth()
                                    : std::ranges::any_of(m_groups, [&](const FlatGroup& group) {
                                          return !inModelOrder(group.members) && inModelOrder(unshuffled(group));
                                      });
        if (m_details.roundRobin)
            for (FlatGroup& group : m_groups)
                group.members = unshuffled(group);
    }

    /// Tells whether the group is the next piece of the same group of the user's. Records the size limits that follow.
    bool continues(std::size_t index) {
        const FlatGroup& group = m_groups[index];
        const FlatGroup* before = index > 0 ? &m_groups[index - 1] : nullptr;
        if (group.members.empty() || (before && before->members.empty()))
            return false;
        if (m_reading.stage3) {
            const bool isCut = before && before->saved == group.saved && before->ep == group.ep;
            const Index ranks = m_topology.dp / std::max(group.ep, 1);
            narrow(m_details.subGroupSizes, {totalOf(group.members, ranks) - totalOf({group.members.back()}, ranks) + 1,
                                             isCut ? totalOf(before->members, ranks) + 1 : unbounded});
            if (isCut || sharesItsGroup(group))
                return isCut;
        }
        if (group.ep == 0)
            return false;
        const Json settings = py::describe(group.hyperparameters);
        const bool isCut = before && before->ep == group.ep && py::describe(before->hyperparameters) == settings &&
                           positionOf(globalName(group, group.members.front().first, firstShare())) >
                               positionOf(globalName(group, before->members.back().first, firstShare()));
        const NamedShapes piece = withOtherSubGroups(group);
        narrow(m_details.maxGroupSizes,
               {piece.size() > 1 ? totalOf(piece) : 1,
                isCut ? totalOf(withOtherSubGroups(*before)) + totalOf({group.members.front()}) : unbounded});
        return isCut;
    }

    NamedShapes withOtherSubGroups(const FlatGroup& group) const {
        if (!m_reading.stage3)
            return group.members;
        NamedShapes members;
        for (const FlatGroup& other : m_groups)
            if (other.saved == group.saved)
                members.insert(members.end(), other.members.begin(), other.members.end());
        return members;
    }

    /// Tells whether these are experts that the optimizer has not been given a group for.
    bool sharesItsGroup(const FlatGroup& group) const {
        return m_details.autoEp && m_reading.stage3 && group.ep > 0 && m_reference &&
               !group.hyperparameters["moe"].truth();
    }

    int firstShare() const { return m_details.expertsSpanTensorRanks ? m_rank.tp : 0; }

    /// Experts inherit the hyperparameters of the group that they were taken from, and keep the groups' order.
    std::size_t userGroupFor(const FlatGroup& group, std::size_t first) {
        const py::Value own = group.ep > 0 ? group.hyperparameters.without({"name", "moe"}) : group.hyperparameters;
        for (std::size_t index = first; group.ep > 0 && index < m_rank.groups.size(); ++index)
            if (py::describe(m_rank.groups[index].hyperparameters.without({"name", "moe"})) == py::describe(own))
                return index;
        m_rank.groups.push_back({own, stepOf(own["step"])});
        return m_rank.groups.size() - 1;
    }

    /// ZeRO-3 keeps a group whose parameters are all frozen, though it has no sub-group.
    void addGroupsWithoutParameters(std::size_t before) {
        const py::List saved =
            m_reading.stage3 && !m_details.autoEp ? parameterGroupsOf(wrapperStateOf(m_reading, m_rank)) : py::List();
        while (m_rank.groups.size() < std::min(before, saved.size()))
            m_rank.groups.push_back({saved[m_rank.groups.size()].without({"params"})});
    }

    void recoverUserGroups() {
        std::vector<std::pair<int, int>> order;
        std::map<int, std::size_t> nextByDegree;
        std::size_t user = 0;
        for (std::size_t index = 0; index < m_groups.size(); ++index) {
            const FlatGroup& group = m_groups[index];
            if (!continues(index)) {
                addGroupsWithoutParameters(group.saved);
                if (sharesItsGroup(group))
                    m_details.autoEp->sharesGroups = true;
                if (!m_details.autoEp || index == 0 || m_groups[index - 1].saved != group.saved)
                    user = userGroupFor(group, sharesItsGroup(group) ? m_rank.groups.size() : nextByDegree[group.ep]);
                if (m_details.autoEp && user == m_rank.firstSavedGroups.size())
                    m_rank.firstSavedGroups.push_back(group.saved);
                nextByDegree[group.ep] = user + 1;
                order.emplace_back(user, group.ep);
            }
            NamedGroup& target = m_rank.groups[user];
            if (m_reference)
                target.step = std::max(target.step, stepOf(m_reference->partitions[index].scalars["step"]));
            for (const auto& [expertRank, owners] : ownersOf(group)) {
                for (const auto& [name, shape] : group.members) {
                    target.members.push_back(globalName(group, name, expertRank));
                    if (const std::optional<ExpertName> expert = group.ep > 0 ? expertNameOf(name) : std::nullopt)
                        m_details.expertDegrees[expert->layer] = group.ep;
                }
            }
            m_topology.ep = std::max(m_topology.ep, group.ep);
        }
        addGroupsWithoutParameters(std::numeric_limits<std::size_t>::max());
        if (m_details.autoEp && !m_groups.empty())
            m_rank.savedGroupCount = m_groups.back().saved + 1;
        if (m_topology.pp == 1)
            m_details.groupOrder = std::move(order);
    }

    Reading& m_reading;
    LayoutBuilder& m_builder;
    Details& m_details;
    Topology& m_topology;
    ModelRank& m_rank;
    const Shard* m_reference;
    std::vector<FlatGroup> m_groups;
    std::map<std::string, int> m_localExperts;
    std::set<std::string> m_opaque;
};

} // namespace

void readPartitions(Reading& reading, ModelRank& rank) {
    PartitionReader(reading, rank).run();
}

} // namespace shardscope::deepspeed
