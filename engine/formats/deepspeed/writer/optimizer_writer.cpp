#include "engine/formats/common/optimizer_defaults.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/deepspeed/muon.h"
#include "engine/formats/deepspeed/writer/target_run.h"

namespace shardscope::deepspeed {
namespace {

struct Vector {
    std::string role;
    DType dtype;
    bool hasFullMatrices = false;
};

DType masterTypeOf(const Tensor& tensor) {
    const Content* master = tensor.find(role::master);
    return master ? master->dtype : tensor.weightType() == DType::F64 ? DType::F64 : DType::F32;
}

/// Lists the master, and then every moment that a member has, in the widest type that one has it in.
std::vector<Vector> vectorsOf(const std::vector<std::vector<Local>>& shares) {
    std::vector<Vector> vectors;
    const auto add = [&](std::string_view role, DType dtype) {
        const auto known = std::ranges::find(vectors, role, &Vector::role);
        if (known == vectors.end())
            vectors.push_back({std::string(role), dtype});
        else if (known->dtype != dtype)
            known->dtype = known->dtype == DType::F64 || dtype == DType::F64 ? DType::F64 : DType::F32;
    };
    for (const std::vector<Local>& share : shares) {
        for (const Local& member : share) {
            add(role::master, masterTypeOf(*member.tensor));
            for (const Content& content : member.tensor->contents)
                if (role::isMoment(content.role))
                    add(content.role, content.dtype);
        }
    }
    return vectors.empty() ? std::vector<Vector>{{std::string(role::master), DType::F32}} : vectors;
}

py::Value stateDict(py::Items state, py::Value groups) {
    return py::makeDict({{"state", py::makeDict(std::move(state))}, {"param_groups", std::move(groups)}});
}

class ShardWriter {
public:
    ShardWriter(const TargetRun& run, Coordinates at, const RankGroups& groups)
        : m_run(run), m_builder(run.builder), m_at(at), m_groups(groups) {
        for (const FlatGroup& flat : groups.flat) {
            Group& group = m_flat.emplace_back(
                Group{flat.shares, vectorsOf(flat.shares), run.topology, scalarStateOf(run, flat.shares.front())});
            group.topology.ep = static_cast<int>(flat.shares.size());
            const Index partitions = run.topology.dp / group.topology.ep;
            for (const Local& member : flat.shares.front())
                group.starts.push_back(checkedAdd(
                    group.starts.back(), run.isStage3() ? ceilDiv(member.count(), partitions) : member.count()));
            group.size =
                run.isStage3() ? group.starts.back() : roundUp(group.starts.back(), 2 * partitions) / partitions;
            for (Vector& vector : group.vectors)
                vector.hasFullMatrices =
                    !run.isStage3() && isMuonMomentum(groups.hyperparameters[flat.saved], vector.role);
            group.addresses.assign(flat.shares.size(), std::vector(group.vectors.size(), Shards(partitions)));
        }
    }

    void run() {
        const py::Value config = m_run.clientStateOf(m_at)["ds_config"];
        FileId first = 0;
        for (int dp = 0; dp < m_run.topology.dp; ++dp) {
            const Coordinates at{dp, m_at.tp, m_at.pp};
            const std::string name = shardFileName(m_run.bf16, dp, m_run.modelRank(at));
            if (dp > 0 && m_run.isStage3() && !m_run.autoEp) { // all ranks' headers are the same
                const FileId twin = m_builder.addTwin(first, m_run.tag + "/" + name, m_run.topology.rankOf(at));
                for (Group& group : m_flat)
                    for (Shards& shards : group.addresses.front())
                        shards[dp] = {twin, shards.front().record};
                continue;
            }
            first = m_run.addFile(name, at);
            m_builder.appendArchive(first, py::makeDict({{"optimizer_state_dict", wrapperState(first, dp)},
                                                         {"ds_config", config},
                                                         {"ds_version", writtenVersion}}));
        }
        for (Group& group : m_flat)
            placeMembers(group);
    }

private:
    struct Group {
        const std::vector<std::vector<Local>>& shares;
        std::vector<Vector> vectors;
        /// The topology has this group's expert degree.
        Topology topology;
        py::Value scalars;
        /// These are each member's start and the end, in the entire flat group or, under ZeRO-3, in one partition.
        std::vector<Index> starts{0};
        Index size = 0;
        /// The addresses are indexed by share and by vector.
        std::vector<std::vector<Shards>> addresses;
    };

    static py::Value mappingOf(const Group& group, Range partition) {
        py::Items fragments;
        auto member = std::ranges::upper_bound(group.starts, partition.begin) - group.starts.begin() - 1;
        for (; member + 1 < std::ssize(group.starts) && group.starts[member] < partition.end; ++member) {
            const Range held = intersect(Range{group.starts[member], group.starts[member + 1]}, partition);
            if (!held.empty())
                fragments.emplace_back(
                    group.shares.front()[member].name,
                    py::makeInstance("deepspeed.utils.tensor_fragment", "fragment_address",
                                     py::makeDict({{"numel", held.size()}, {"start", held.begin - partition.begin}})));
        }
        return py::makeOrderedDict(std::move(fragments));
    }

    void addFullMatrices(FileId file, int dp, const Group& group, const Vector& vector, Range partition,
                         py::Items& state) const {
        const Range held = fullMatricesIn(group.starts, partition);
        if (held.empty())
            return;
        const TargetBuilder::Slot slot = m_builder.addSlot(file, vector.dtype, held.size(), Record::Slack::Padding);
        state.emplace_back(vector.role, slot.view({held.size()}));
        auto member = std::ranges::lower_bound(group.starts, held.begin) - group.starts.begin();
        for (; group.starts[member] < held.end; ++member) {
            const Local& local = group.shares[group.topology.expertRankOf(dp)][member];
            const Address address{file, slot.address.record, group.starts[member] - held.begin};
            m_run.place(local, vector.role, vector.dtype, Placement::single(local.count(), address),
                        partition.begin / group.size - group.starts[member] / group.size,
                        ceilDiv(local.count(), group.size) + 1);
        }
    }

    py::Value wrapperState(FileId file, int dp) {
        py::Items states;
        py::List masters;
        py::List paddings;
        py::List counts;
        py::List mappings;
        for (Group& group : m_flat) {
            const Index partitions = group.topology.dp / group.topology.ep;
            const Index place = group.topology.expertReplicaOf(dp);
            const Range partition{place * group.size, (place + 1) * group.size};
            const Index padding =
                m_run.isStage3() ? 0 : std::clamp<Index>(partition.end - group.starts.back(), 0, group.size);
            py::Items state = group.scalars.items();
            for (std::size_t index = 0; index < group.vectors.size(); ++index) {
                if (group.vectors[index].hasFullMatrices) {
                    addFullMatrices(file, dp, group, group.vectors[index], partition, state);
                    continue;
                }
                const TargetBuilder::Slot slot =
                    m_builder.addSlot(file, group.vectors[index].dtype, group.size, Record::Slack::Padding);
                group.addresses[group.topology.expertRankOf(dp)][index][place] = slot.address;
                if (index == 0)
                    masters.push_back(slot.view({group.size - (m_run.bf16Optimizer ? 0 : padding)}));
                else
                    state.emplace_back(group.vectors[index].role, slot.view({group.size}));
            }
            if (!state.empty())
                states.emplace_back(masters.size() - 1, py::makeDict(std::move(state)));
            paddings.emplace_back(!m_run.bf16Optimizer      ? padding
                                  : place + 1 == partitions ? partition.end - group.starts.back()
                                                            : 0);
            counts.emplace_back(partitions);
            if (!m_run.isStage3())
                mappings.push_back(mappingOf(group, partition));
        }
        const py::Value base = stateDict(std::move(states), flatParameterGroups(m_groups));
        py::Items items = m_run.wrapperItems();
        if (m_run.isStage3())
            items.insert(items.end(), {{"partition_count", m_run.topology.dp},
                                       {"optimizer_state_dict", base},
                                       {"fp32_flat_groups", py::makeList(std::move(masters))}});
        else
            items.insert(items.end(), {{"base_optimizer_state", base},
                                       {"single_partition_of_fp32_groups", py::makeList(std::move(masters))},
                                       {"group_paddings", py::makeList(std::move(paddings))},
                                       {"partition_count", py::makeList(std::move(counts))},
                                       {"ds_version", writtenVersion},
                                       {"param_slice_mappings", py::makeList(std::move(mappings))}});
        if (m_run.isStage3() && m_run.autoEp)
            items.emplace_back("ds_zero_partition_groups", partitionGroupsOf(dp));
        return py::makeDict(std::move(items));
    }

    /// AutoEP's loader compares this with the ranks that partition each of its own sub-groups.
    py::Value partitionGroupsOf(int dp) const {
        py::List entries;
        for (const Group& group : m_flat) {
            const Topology& topology = group.topology;
            const bool holdsExperts = m_run.holdsStackedExperts(*group.shares.front().front().tensor);
            py::List ranks;
            for (int other = 0; other < topology.dp; ++other)
                if (topology.expertRankOf(other) == topology.expertRankOf(dp))
                    ranks.emplace_back(other);
            entries.push_back(py::makeDict(
                {{"sub_group", entries.size()},
                 {"partition_count", topology.dp / topology.ep},
                 {"partition_rank", topology.expertReplicaOf(dp)},
                 {"partition_ranks", py::makeList(std::move(ranks))},
                 {"families", py::makeList({holdsExperts ? "autoep_expert" : "replicated"})},
                 {"group_names", py::makeList({holdsExperts ? expertGroupName(topology.ep) : "replicated"})}}));
        }
        return py::makeList(std::move(entries));
    }

    void placeMembers(Group& group) const {
        for (std::size_t share = 0; share < group.shares.size(); ++share) {
            for (std::size_t index = 0; index < group.vectors.size(); ++index) {
                if (group.vectors[index].hasFullMatrices)
                    continue;
                const auto shards = std::make_shared<const Shards>(std::move(group.addresses[share][index]));
                for (std::size_t position = 0; position < group.shares[share].size(); ++position) {
                    const Local& member = group.shares[share][position];
                    const Index start = group.starts[position];
                    m_run.place(member, group.vectors[index].role, group.vectors[index].dtype,
                                m_run.isStage3() ? Placement::splitEvenly(member.count(), shards, start)
                                                 : Placement::inFlatGroup(member.count(), shards, group.size, start));
                }
            }
        }
    }

    const TargetRun& m_run;
    TargetBuilder& m_builder;
    Coordinates m_at;
    const RankGroups& m_groups;
    std::vector<Group> m_flat;
};

/// Adds one entry of `state` for the members, which lie end to end in it. Returns the master.
py::Value addUnshardedState(const TargetRun& run, FileId file, const std::vector<Local>& members, const Shape& shape,
                            py::Items& states, Index key) {
    py::Value master;
    py::Items state = scalarStateOf(run, members).items();
    for (const Vector& vector : vectorsOf({members})) {
        if (vector.role == role::master && run.wrapper == Wrapper::None)
            continue;
        const TargetBuilder::Slot slot = run.builder.addSlot(file, vector.dtype, elementsOf(shape));
        Address address = slot.address;
        for (const Local& member : members) {
            run.place(member, vector.role, vector.dtype, Placement::single(member.count(), address));
            address.element += member.count();
        }
        if (vector.role == role::master)
            master = slot.view(shape);
        else
            state.emplace_back(vector.role, slot.view(shape));
    }
    if (!state.empty())
        states.emplace_back(key, py::makeDict(std::move(state)));
    return master;
}

} // namespace

py::Value scalarStateOf(const TargetRun& run, const std::vector<Local>& members) {
    const Tensor* furthest = nullptr;
    std::set<std::optional<Index>> steps;
    const py::Node* previous = nullptr;
    for (const Local& member : members) {
        const py::Value& scalars = member.tensor->scalars;
        if (furthest && scalars.node() == previous)
            continue;
        previous = scalars.node();
        const std::optional<Index> step = stepOf(scalars["step"]);
        if (!furthest || step > *steps.rbegin())
            furthest = member.tensor;
        steps.insert(step);
    }
    steps.erase(std::nullopt);
    if (steps.size() > 1)
        run.builder.warn("parameters of one flat group were at different optimizer steps; all get the latest");
    return furthest ? shardscope::scalarStateOf(run.source, *furthest) : py::makeDict();
}

py::Value flatParameterGroups(const RankGroups& groups) {
    std::vector<py::List> positions(groups.hyperparameters.size());
    for (std::size_t index = 0; index < groups.flat.size(); ++index)
        positions[groups.flat[index].saved].emplace_back(index);
    py::List saved;
    for (std::size_t index = 0; index < positions.size(); ++index)
        saved.push_back(groups.hyperparameters[index].with("params", py::makeList(std::move(positions[index]))));
    return py::makeList(std::move(saved));
}

void writeShards(const TargetRun& run, Coordinates at, const RankGroups& groups) {
    ShardWriter(run, at, groups).run();
}

py::Value wrappedOptimizer(const TargetRun& run, FileId file, const RankGroups& groups) {
    py::Items states;
    py::List masters;
    py::List saved;
    Index next = 0;
    for (const FlatGroup& flat : groups.flat) {
        const std::vector<Local>& members = flat.shares.front();
        py::List keys;
        py::List own;
        Index total = 0;
        for (const Local& member : members) {
            total += member.count();
            if (run.wrapper != Wrapper::Fused)
                own.push_back(
                    addUnshardedState(run, file, {member}, member.shape, states, keys.emplace_back(next++).integer()));
        }
        masters.push_back(run.wrapper == Wrapper::Fused ? addUnshardedState(run, file, members, {total}, states,
                                                                            keys.emplace_back(next++).integer())
                                                        : py::makeList(std::move(own)));
        saved.push_back(groups.hyperparameters[flat.saved].with("params", py::makeList(std::move(keys))));
    }
    py::Value base = stateDict(std::move(states), py::makeList(std::move(saved)));
    if (run.wrapper == Wrapper::None)
        return base;
    const LossScale& scale = run.lossScale;
    const py::Value& configured = run.source.state.other["ds_config"]["gradient_clipping"];
    constexpr double defaultClipping = 1.0;
    return py::makeDict(
        {{"dynamic_loss_scale", scale.dynamic},
         {"cur_scale", scale.scale},
         {"cur_iter", scale.iteration},
         {"last_overflow_iter", scale.lastOverflow},
         {"scale_factor", scale.factor},
         {"scale_window", scale.window},
         {"optimizer_state_dict", base},
         {run.wrapper == Wrapper::Fused ? "fp32_groups_flat" : "fp32_groups", py::makeList(std::move(masters))},
         {"clip_grad", !run.saved.gradientClipping.isNone() ? run.saved.gradientClipping
                       : configured.isNumber()              ? configured
                                                            : defaultClipping}});
}

} // namespace shardscope::deepspeed
