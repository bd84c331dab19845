#include "engine/training/collectives/communicator.h"

#include "engine/training/collectives/stopwatch.h"

#include <ATen/ops/from_blob.h>

namespace shardscope::training {
namespace {

using enum Collective::Kind;

Index ringBytes(const Collective& collective, int rank, int size) {
    const Index width = collective.buffer.element_size();
    const Index all = collective.buffer.numel() * width;
    if (collective.kind == AllReduce)
        return 2 * all * (size - 1) / size;
    // Around a ring, a rank forwards every part but the one that its successor owns.
    const int unsent = collective.kind == AllGather ? (rank + 1) % size : rank;
    return all - collective.counts[unsent] * width;
}

} // namespace

Pending::Pending(std::function<double()> finish, std::string_view name, std::shared_ptr<Traffic> traffic)
    : m_finish(std::move(finish)), m_name(name), m_traffic(std::move(traffic)) {}

void Pending::wait() {
    if (!m_finish)
        return;
    if (m_traffic->observer)
        m_traffic->observer(m_name);
    const Stopwatch blocked;
    const double waiting = std::exchange(m_finish, nullptr)();
    m_traffic->waitingSeconds += waiting;
    m_traffic->communicationSeconds += std::max(0.0, blocked.seconds() - waiting);
    if (m_traffic->observer)
        m_traffic->observer({});
}

Communicator::Communicator(std::shared_ptr<Transport> transport, std::shared_ptr<Traffic> traffic)
    : m_transport(std::move(transport)), m_traffic(std::move(traffic)) {}

Pending Communicator::launch(Collective collective, Purpose purpose, bool overlap) const {
    if (size() == 1) {
        if (collective.kind == AllToAll)
            collective.output.copy_(collective.buffer);
        return {};
    }
    const std::string_view name = nameOf(collective.kind);
    (purpose == Purpose::Training ? m_traffic->trainingBytes : m_traffic->otherBytes) +=
        ringBytes(collective, rank(), size());
    if (!overlap)
        return {[transport = m_transport, collective] { return transport->start(collective, false)->wait(); }, name,
                m_traffic};
    const std::shared_ptr<Transfer> transfer = m_transport->start(std::move(collective), true);
    return {[transfer] { return transfer->wait(); }, name, m_traffic};
}

Pending Communicator::start(Collective collective, Purpose purpose) const {
    return launch(std::move(collective), purpose, true);
}

void Communicator::run(Collective collective, Purpose purpose) const {
    launch(std::move(collective), purpose, false).wait();
}

void Communicator::sum(const at::Tensor& values) const {
    for (const at::Tensor& part : values.view(-1).split(maxCollectiveElements))
        run({AllReduce, part}, Purpose::Other);
}

std::vector<double> Communicator::sum(std::vector<double> values) const {
    sum(at::from_blob(values.data(), {std::ssize(values)}, at::kDouble));
    return values;
}

void Communicator::broadcastFromFirst(const at::Tensor& values) const {
    for (const at::Tensor& part : values.view(-1).split(maxCollectiveElements)) {
        std::vector<Index> counts(size());
        counts.front() = part.numel();
        run({AllGather, part, counts}, Purpose::Other);
    }
}

} // namespace shardscope::training
