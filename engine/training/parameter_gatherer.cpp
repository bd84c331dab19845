#include "engine/training/parameter_gatherer.h"

#include <c10/core/InferenceMode.h>

namespace shardscope::training {
namespace {

Index byteCount(const at::Tensor& tensor) {
    return tensor.numel() * tensor.element_size();
}

/// Without this, libtorch would follow the null pointer of a released parameter. Older releases cannot undo it.
template <class Storage>
void guardAccess(Storage& storage, bool released) {
    if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); }) {
        if (released)
            storage.release_data_and_set_meta_custom_data_ptr_error_msg_(
                "At ZeRO stage 3, a parameter has values only while its module runs, in a forward pass or in the "
                "engine's backward pass. To read it elsewhere, gather it first: in Python, `with engine.gathered():`.");
        else
            storage.clear_data_ptr_access_error_msg_();
    }
}

void resizeStorage(const at::Tensor& tensor, Index bytes) {
    c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
    storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
    storage.set_nbytes(bytes);
    guardAccess(storage, bytes < byteCount(tensor));
}

} // namespace

ParameterGatherer::ParameterGatherer(ModelState& state, const ModelParts& model) : m_state(state) {
    const ZeroConfig& zero = state.config.zero;
    if (zero.stage < 3)
        return;
    m_blocks.resize(model.blocks.size());
    for (Parameter& parameter : state.frozen)
        if (parameter.block)
            join(m_blocks[*parameter.block], parameter);
    for (Parameter& parameter : state.parameters) {
        if (parameter.block) {
            join(m_blocks[*parameter.block], parameter);
            continue;
        }
        const Index limit = std::min(zero.allgatherBucketSize, maxCollectiveElements / 2);
        if (m_resident.empty() || m_resident.back().columns * state.world.size() + parameter.size > limit)
            m_resident.emplace_back();
        join(m_resident.back(), parameter);
    }
}

void ParameterGatherer::join(Unit& unit, Parameter& parameter) {
    const Index ranks = m_state.world.size();
    const at::Tensor rows = parameter.shard.new_empty({ranks, parameter.shard.numel()});
    // The parameter keeps its own version counter, so autograd does not take a gather for a change.
    parameter.tensor.set_data(rows.view(-1).narrow(0, 0, parameter.size).view(parameter.tensor.sizes()));
    parameter.storage = rows.storage();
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
    // The transit may outlive the pass that fetches it.
    const c10::InferenceMode ordinary(false);
    const Communicator& world = m_state.world;
    unit.transit = unit.rows.front().new_empty({world.size(), unit.columns});
    count(byteCount(unit.transit));
    const at::Tensor own = unit.transit[world.rank()];
    Index column = 0;
    for (const Parameter* member : unit.members) {
        own.narrow(0, column, member->shard.numel()).copy_(member->shard);
        column += member->shard.numel();
    }
    // Blocks are often of one size, so ranks that ask for different ones would otherwise get a mixture.
    const int label = static_cast<int>(unit.members.front()->block.value_or(0));
    m_trace = (m_trace * 31 + label + 1) % 1'000'000'007;
    Collective gather{.kind = Collective::Kind::AllGather,
                      .buffer = unit.transit.view(-1),
                      .counts = std::vector<Index>(world.size(), unit.columns),
                      .label = label};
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
    if (unit.held)
        return;
    unit.pending.wait();
    if (unit.transit.defined())
        count(-byteCount(std::exchange(unit.transit, at::Tensor())));
    if (!std::exchange(unit.gathered, false))
        return;
    for (Parameter* member : unit.members)
        m_state.keepChanges(*member);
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
    if (m_blocks.empty() || m_blocks[block].held)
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

void ParameterGatherer::add(std::size_t block) {
    if (!m_blocks.empty())
        complete(m_blocks[block]);
}

void ParameterGatherer::hold(std::size_t block) {
    add(block);
    if (!m_blocks.empty())
        m_blocks[block].held = true;
}

void ParameterGatherer::holdAll() {
    gatherResident(Purpose::Other);
    for (std::size_t block = 0; block < m_blocks.size(); ++block)
        hold(block);
}

void ParameterGatherer::releaseBlocks() {
    for (Unit& unit : m_blocks)
        release(unit);
}

void ParameterGatherer::releaseAll() {
    for (Unit& unit : m_blocks)
        unit.held = false;
    releaseBlocks();
    for (Unit& unit : m_resident)
        release(unit);
}

} // namespace shardscope::training
