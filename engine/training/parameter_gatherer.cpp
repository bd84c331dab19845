#include "engine/training/parameter_gatherer.h"

namespace shardscope::training {
namespace {

Index byteCount(const at::Tensor& tensor) {
    return tensor.numel() * tensor.element_size();
}

void resizeStorage(const at::Tensor& tensor, Index bytes) {
    const c10::Storage& storage = tensor.storage();
    storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
    storage.set_nbytes(bytes);
}

} // namespace

ParameterGatherer::ParameterGatherer(ModelState& state, const ModelParts& model) : m_state(state) {
    const ZeroConfig& zero = state.config.zero;
    if (zero.stage < 3)
        return;
    m_blocks.resize(model.blocks.size());
    for (const Parameter& parameter : state.parameters) {
        const auto block = std::ranges::find_if(
            model.blocks, [&](const auto& candidate) { return parameter.name.starts_with(candidate.first); });
        if (block != model.blocks.end() && parameter.aliases.empty() &&
            parameter.size > zero.paramPersistenceThreshold) {
            add(m_blocks[block - model.blocks.begin()], parameter);
            continue;
        }
        const Index limit = std::min(zero.allgatherBucketSize, maxCollectiveElements / 2);
        if (m_resident.empty() || m_resident.back().columns * state.world.size() + parameter.size > limit)
            m_resident.emplace_back();
        add(m_resident.back(), parameter);
    }
}

void ParameterGatherer::add(Unit& unit, const Parameter& parameter) {
    const Index ranks = m_state.world.size();
    const at::Tensor rows = parameter.group->weightShard.new_empty({ranks, ceilDiv(parameter.size, ranks)});
    // The parameter keeps its own version counter, so autograd does not take a gather for a change.
    parameter.tensor.set_data(rows.view(-1).narrow(0, 0, parameter.size).view(parameter.tensor.sizes()));
    resizeStorage(rows, 0);
    unit.members.push_back(&parameter);
    unit.rows.push_back(rows);
    unit.columns += rows.size(1);
}

void ParameterGatherer::count(Index bytes) {
    m_peakBytes = std::max(m_peakBytes, m_bytes += bytes);
}

void ParameterGatherer::fetch(Unit& unit, bool ahead) {
    if (unit.gathered || unit.transit.defined() || unit.members.empty())
        return;
    const Communicator& world = m_state.world;
    unit.transit = unit.rows.front().new_empty({world.size(), unit.columns});
    count(byteCount(unit.transit));
    const at::Tensor own = unit.transit[world.rank()];
    Index column = 0;
    for (std::size_t member = 0; member < unit.members.size(); ++member) {
        const Parameter& parameter = *unit.members[member];
        const Index columns = unit.rows[member].size(1);
        own.narrow(0, column, columns).copy_(parameter.group->weightShard.narrow(0, parameter.offset, columns));
        column += columns;
    }
    Collective gather{Collective::Kind::AllGather, unit.transit.view(-1),
                      std::vector<Index>(world.size(), unit.columns)};
    if (ahead)
        unit.pending = world.start(std::move(gather), m_purpose);
    else
        world.run(std::move(gather), m_purpose);
}

void ParameterGatherer::complete(Unit& unit) {
    fetch(unit, false);
    if (!unit.transit.defined())
        return;
    unit.pending.wait();
    const at::Tensor transit = std::exchange(unit.transit, at::Tensor());
    Index column = 0;
    for (const at::Tensor& rows : unit.rows) {
        resizeStorage(rows, byteCount(rows));
        rows.copy_(transit.narrow(1, column, rows.size(1)));
        column += rows.size(1);
    }
    unit.gathered = true;
    count(byteCount(transit));
    count(-byteCount(transit));
}

void ParameterGatherer::release(Unit& unit) {
    unit.pending.wait();
    if (unit.transit.defined())
        count(-byteCount(std::exchange(unit.transit, at::Tensor())));
    if (!std::exchange(unit.gathered, false))
        return;
    for (const at::Tensor& rows : unit.rows) {
        resizeStorage(rows, 0);
        count(-byteCount(rows));
    }
}

void ParameterGatherer::gatherResident(Purpose purpose) {
    m_purpose = purpose;
    for (Unit& unit : m_resident)
        complete(unit);
}

void ParameterGatherer::enter(std::size_t block, int direction) {
    if (m_blocks.empty())
        return;
    const std::size_t next = block + direction;
    for (std::size_t other = 0; other < m_blocks.size(); ++other)
        if (other != block && (other != next || m_blocks[other].gathered))
            release(m_blocks[other]);
    complete(m_blocks[block]);
    const ZeroConfig& zero = m_state.config.zero;
    if (next < m_blocks.size() && zero.overlapComm && zero.prefetchBucketSize > 0)
        fetch(m_blocks[next], true);
}

void ParameterGatherer::releaseBlocks() {
    for (Unit& unit : m_blocks)
        release(unit);
}

void ParameterGatherer::releaseAll() {
    releaseBlocks();
    for (Unit& unit : m_resident)
        release(unit);
}

} // namespace shardscope::training
