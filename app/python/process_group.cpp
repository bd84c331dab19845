#include "app/python/process_group.h"

#include "engine/training/collectives/communicator.h"
#include "engine/training/collectives/device_plan.h"
#include "engine/training/collectives/host_transport.h"
#include "engine/training/collectives/mpi_transport.h"
#include "engine/training/collectives/ring.h"

#include <ATen/ops/from_blob.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

// PyTorch 2.13 has new names for three collectives, which older releases lack.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace shardscope::training {
namespace {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

/// The group of one script's ranks is never divided, because only the built-in models spread experts.
template <class Base>
class OverGroup : public Base {
public:
    OverGroup(Group group, at::Device device) : m_group(std::move(group)), m_device(device) {}

    int rank() const override { return m_group->getRank(); }
    int size() const override { return m_group->getSize(); }
    std::shared_ptr<Transport> split(int) override { refuse("a script's ranks cannot be divided among experts"); }

protected:
    const Group m_group;
    const at::Device m_device;
};

/// Gloo's own reduce-scatter is an all-reduce of a copy, so this uses only its messages. Their tag keeps them apart
/// from whatever the script sends meanwhile.
class GlooTransport final : public OverGroup<HostTransport> {
public:
    using OverGroup::OverGroup;

private:
    static constexpr int tag = 0x5c09e;

    bool meet(Index signature) const override {
        Index before = 0;
        ring().passOn(at::from_blob(&signature, {1}, at::kLong), at::from_blob(&before, {1}, at::kLong));
        return before == signature;
    }

    void exchange(const Collective& collective) const override { ring().run(collective); }

    Ring ring() const {
        return {rank(), size(), Index{2} << 20, [this](const Ring::Messages& sends, const Ring::Messages& receives) {
                    Works works;
                    for (const auto& [tensor, peer] : receives) {
                        std::vector tensors{tensor};
                        works.push_back(m_group->recv(tensors, peer, tag));
                    }
                    for (const auto& [tensor, peer] : sends) {
                        std::vector tensors{tensor};
                        works.push_back(m_group->send(tensors, peer, tag));
                    }
                    for (const auto& work : works)
                        work->wait();
                }};
    }
};

class GroupTransfer final : public Transfer {
public:
    double wait() override {
        for (const auto& work : std::exchange(works, {}))
            work->wait();
        if (result.defined())
            onHost.copy_(result);
        return 0;
    }

    Works works;
    /// These are defined if the result has to be copied back from the device.
    at::Tensor result;
    at::Tensor onHost;
};

/// This uses the back end's own collectives, as suits NCCL. They are ordered with the device's work by PyTorch.
class GroupTransport final : public OverGroup<Transport> {
public:
    using OverGroup::OverGroup;

    std::unique_ptr<Transfer> start(Collective collective, bool) override {
        auto transfer = std::make_unique<GroupTransfer>();
        at::Tensor buffer = collective.buffer.to(m_device);
        if (collective.kind == CollectiveKind::AllToAll) {
            transfer->works = {
                m_group->alltoall_base(collective.output, buffer, collective.outputCounts, collective.counts)};
            return transfer;
        }
        if (!buffer.is_same(collective.buffer)) {
            transfer->result = buffer;
            transfer->onHost = collective.buffer;
        }
        for (const NcclCall& call : ncclCallsOf({collective.kind, rank(), buffer.numel(), collective.counts}))
            transfer->works.push_back(launch(call, buffer));
        return transfer;
    }

private:
    c10::intrusive_ptr<c10d::Work> launch(const NcclCall& call, at::Tensor& buffer) const {
        using enum NcclCall::Function;
        std::vector part{buffer.narrow(0, std::max(call.from, call.to), call.count)};
        switch (call.function) {
        case ReduceScatter:
            return m_group->_reduce_scatter_base(part.front(), buffer);
        case AllGather:
            return m_group->_allgather_base(buffer, part.front());
        case Reduce:
            return m_group->reduce(part, {.rootRank = call.peer});
        case Broadcast:
            return m_group->broadcast(part, {.rootRank = call.peer});
        default:
            return m_group->allreduce(part);
        }
    }
};

} // namespace

std::shared_ptr<Transport> connectProcessGroup(const std::string& name, at::Device device) {
    Group group = c10d::resolve_process_group(name);
    if (device.is_cpu() && group->getBackend(at::kCPU)->getBackendName() == "gloo" &&
        group->getBackendType() != c10d::ProcessGroup::CUSTOM)
        return std::make_shared<GlooTransport>(std::move(group), device);
    return std::make_shared<GroupTransport>(std::move(group), device);
}

std::string shareAddress(const std::function<std::string(bool)>& address) {
    const MpiWorld mpi = startMpi();
    const Communicator world(mpi.transport);
    std::string text = world.rank() == 0 ? address(mpi.localRanks == world.size()) : "";
    text.resize(512);
    world.broadcastFromFirst(at::from_blob(text.data(), {std::ssize(text)}, at::kByte));
    finishMpi();
    return text.substr(0, text.find('\0'));
}

} // namespace shardscope::training
