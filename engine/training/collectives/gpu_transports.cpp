#include "engine/training/collectives/gpu_transports.h"

#include "engine/training/collectives/communicator.h"
#include "engine/training/collectives/device_monitor.h"
#include "engine/training/collectives/mpi_transport.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDAGuard.h>
#include <nccl.h>

#include <set>

namespace shardscope::training {
namespace {

using namespace std::chrono_literals;
using c10::cuda::getCurrentCUDAStream;

// NCCL

void check(ncclResult_t result) {
    if (result != ncclSuccess)
        fail("NCCL failed: {}. {}", ncclGetErrorString(result), ncclGetLastError(nullptr));
}

ncclDataType_t ncclTypeOf(const at::Tensor& tensor) {
    switch (tensor.scalar_type()) {
    case at::kFloat:
        return ncclFloat32;
    case at::kDouble:
        return ncclFloat64;
    case at::kHalf:
        return ncclFloat16;
    case at::kBFloat16:
        return ncclBfloat16;
    case at::kLong:
        return ncclInt64;
    case at::kByte:
        return ncclUint8;
    default:
        refuse("tensors of type {} cannot be sent", c10::toString(tensor.scalar_type()));
    }
}

ncclResult_t enqueue(const NcclCall& call, const Collective& collective, ncclDataType_t type, ncclComm_t group,
                     cudaStream_t stream) {
    using enum NcclCall::Function;
    const auto address = [](const at::Tensor& tensor, Index element) {
        return static_cast<std::byte*>(tensor.data_ptr()) + element * tensor.element_size();
    };
    const auto count = static_cast<std::size_t>(call.count);
    if (call.function == Recv)
        return ncclRecv(address(collective.output, call.to), count, type, call.peer, group, stream);
    const std::byte* from = address(collective.buffer, call.from);
    std::byte* to = address(collective.buffer, call.to);
    switch (call.function) {
    case AllReduce:
        return ncclAllReduce(from, to, count, type, ncclSum, group, stream);
    case ReduceScatter:
        return ncclReduceScatter(from, to, count, type, ncclSum, group, stream);
    case AllGather:
        return ncclAllGather(from, to, count, type, group, stream);
    case Reduce:
        return ncclReduce(from, to, count, type, ncclSum, call.peer, group, stream);
    case Broadcast:
        return ncclBroadcast(from, to, count, type, call.peer, group, stream);
    default:
        return ncclSend(from, count, type, call.peer, group, stream);
    }
}

c10::Event timeOn(c10::Stream stream) {
    c10::Event event(at::kCUDA, c10::EventFlag::BACKEND_DEFAULT);
    event.record(stream);
    return event;
}

/// What the groups of a process share. With one stream their collectives run in the order of the calls, which is the
/// same on every rank; on several streams two groups could wait for each other.
struct NcclSession {
    NcclSession(at::Device device, double timeoutSeconds)
        : stream(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index())),
          monitor({[this] { poll(); }, [this] { abort(); }, &giveUp}, DeviceMonitor::Seconds(timeoutSeconds), 10s) {}

    void poll() const {
        c10::cuda::set_device(stream.device_index());
        for (ncclComm_t group : groups) {
            ncclResult_t state = ncclSuccess;
            check(ncclCommGetAsyncError(group, &state));
            check(state == ncclInProgress ? ncclSuccess : state);
        }
    }

    void abort() {
        // The aborts form one group call, or one could wait for a kernel of a group whose turn has not come.
        ncclGroupStart();
        for (ncclComm_t group : std::exchange(groups, {}))
            ncclCommAbort(group);
        ncclGroupEnd();
    }

    static void giveUp(const std::string& failure) {
        fmt::print(stderr, "{}\n", failure);
        abortMpi(1);
    }

    void countHoldUps() {
        for (; !holdUps.empty() && holdUps.front().second.query(); holdUps.pop_front())
            heldUpSeconds += holdUps.front().first.elapsedTime(holdUps.front().second) / 1000;
    }

    const c10::cuda::CUDAStream stream;
    /// Only the monitor's calls touch these.
    std::set<ncclComm_t> groups;
    /// Each pair marks when a computing stream began to wait for a collective, and when it went on.
    std::deque<std::pair<c10::Event, c10::Event>> holdUps;
    double heldUpSeconds = 0;
    DeviceMonitor monitor;
};

/// libtorch's allocator knows only the computing stream. So the tensors are held until that stream waits for the
/// collective; whatever reuses their memory is then queued behind it.
class NcclTransfer final : public Transfer {
public:
    NcclTransfer(std::shared_ptr<NcclSession> session, Collective collective, std::shared_ptr<c10::Event> finished)
        : m_session(std::move(session)), m_collective(std::move(collective)), m_finished(std::move(finished)) {}

    ~NcclTransfer() override {
        if (m_collective.buffer.defined()) // dropped without a wait; a destructor has no use for the status
            static_cast<void>(cudaStreamWaitEvent(computing(), static_cast<cudaEvent_t>(m_finished->eventId())));
    }

    double wait() override {
        c10::Event before = timeOn(computing());
        m_finished->block(computing());
        m_session->holdUps.emplace_back(std::move(before), timeOn(computing()));
        m_collective = {};
        m_session->countHoldUps();
        return 0;
    }

private:
    c10::cuda::CUDAStream computing() const { return getCurrentCUDAStream(m_session->stream.device_index()); }

    std::shared_ptr<NcclSession> m_session;
    Collective m_collective;
    std::shared_ptr<c10::Event> m_finished;
};

class NcclTransport final : public Transport {
public:
    NcclTransport(std::shared_ptr<Transport> mpi, std::shared_ptr<NcclSession> session)
        : m_mpi(std::move(mpi)), m_session(std::move(session)) {
        if (size() == 1)
            return;
        ncclUniqueId id{};
        if (rank() == 0)
            check(ncclGetUniqueId(&id));
        Communicator(m_mpi).broadcastFromFirst(at::from_blob(&id, {sizeof id}, at::kByte));
        const c10::cuda::CUDAGuard device(m_session->stream.device());
        m_session->monitor.call("NCCL's start", [&] {
            const ncclResult_t result = ncclCommInitRank(&m_group, size(), id, rank());
            if (result == ncclInvalidUsage)
                refuse("NCCL cannot start: {}. It needs a GPU for each rank; with \"comm_backend_name\": \"mpi\" ranks "
                       "can share one",
                       ncclGetLastError(nullptr));
            check(result);
            m_session->groups.insert(m_group);
            return nullptr;
        });
    }

    ~NcclTransport() override {
        // While an exception is on its way the other ranks may never come; the process's end frees the group.
        if (m_group == nullptr || std::uncaught_exceptions() > 0)
            return;
        try {
            m_session->stream.synchronize();
            m_session->monitor.call("NCCL's end", [&] {
                m_session->groups.erase(m_group);
                check(ncclCommDestroy(m_group));
                return nullptr;
            });
        } catch (const std::exception& error) {
            fmt::print(stderr, "{}\n", error.what());
        }
    }

    int rank() const override { return m_mpi->rank(); }
    int size() const override { return m_mpi->size(); }

    std::unique_ptr<Transfer> start(Collective collective, bool overlap) override {
        // The host's collectives check too, because a rank with spoiled results must not vote to publish a checkpoint.
        m_session->monitor.check();
        if (collective.buffer.is_cpu())
            return m_mpi->start(std::move(collective), overlap);

        const c10::cuda::CUDAStream stream = m_session->stream;
        const c10::cuda::CUDAGuard device(stream.device());
        const ncclDataType_t type = ncclTypeOf(collective.buffer);
        const std::vector<NcclCall> calls = ncclCallsOf(shapeOf(collective, rank()));
        c10::Event produced(at::kCUDA);
        produced.record(getCurrentCUDAStream());
        produced.block(stream);
        const auto finished = std::make_shared<c10::Event>(at::kCUDA);
        m_session->monitor.call(nameOf(collective.kind), [&] {
            check(ncclGroupStart());
            ncclResult_t result = ncclSuccess;
            for (auto call = calls.begin(); call != calls.end() && result == ncclSuccess; ++call)
                result = enqueue(*call, collective, type, m_group, stream);
            // The work reaches the stream only here.
            const ncclResult_t launched = ncclGroupEnd();
            check(result);
            check(launched);
            finished->record(stream);
            return [finished] { return finished->query(); };
        });
        return std::make_unique<NcclTransfer>(m_session, std::move(collective), finished);
    }

    double settle() override {
        m_session->monitor.check();
        m_session->countHoldUps();
        return std::exchange(m_session->heldUpSeconds, 0);
    }

    std::shared_ptr<Transport> split(int color) override {
        // Starting a group may wait for the entire device.
        m_session->stream.synchronize();
        return std::make_shared<NcclTransport>(m_mpi->split(color), m_session);
    }

private:
    std::shared_ptr<Transport> m_mpi;
    std::shared_ptr<NcclSession> m_session;
    ncclComm_t m_group = nullptr;
};

// MPI

class DeferredTransfer final : public Transfer {
public:
    explicit DeferredTransfer(std::function<double()> finish) : m_finish(std::move(finish)) {}
    double wait() override { return std::exchange(m_finish, nullptr)(); }

private:
    std::function<double()> m_finish;
};

at::Tensor pinnedLike(const at::Tensor& tensor) {
    return at::empty({tensor.numel()}, at::TensorOptions(tensor.scalar_type()).pinned_memory(true));
}

at::Tensor part(const at::Tensor& flat, Range range) {
    return flat.narrow(0, range.begin, range.size());
}

class GpuMpiTransport final : public Transport {
public:
    GpuMpiTransport(std::shared_ptr<Transport> mpi, bool cudaAware) : m_mpi(std::move(mpi)), m_cudaAware(cudaAware) {}

    int rank() const override { return m_mpi->rank(); }
    int size() const override { return m_mpi->size(); }

    std::unique_ptr<Transfer> start(Collective collective, bool overlap) override {
        if (collective.buffer.is_cpu())
            return m_mpi->start(std::move(collective), overlap);
        // MPI adds on the host in any case, and so do our own sums of 16-bit floats.
        const bool sums =
            collective.kind == CollectiveKind::AllReduce || collective.kind == CollectiveKind::ReduceScatter;
        return m_cudaAware && !sums ? startDirectly(std::move(collective)) : startOnHost(collective, overlap);
    }

    std::shared_ptr<Transport> split(int color) override {
        return std::make_shared<GpuMpiTransport>(m_mpi->split(color), m_cudaAware);
    }

private:
    /// MPI knows no streams, and needs the CUDA context of this thread: so it runs here and now.
    std::unique_ptr<Transfer> startDirectly(Collective collective) const {
        const c10::cuda::CUDAGuard device(collective.buffer.device());
        getCurrentCUDAStream().synchronize();
        const double waiting = m_mpi->start(std::move(collective), false)->wait();
        return std::make_unique<DeferredTransfer>([waiting] { return waiting; });
    }

    std::unique_ptr<Transfer> startOnHost(const Collective& collective, bool overlap) const {
        const bool inPlace = collective.kind != CollectiveKind::AllToAll;
        const HostCopies copies = hostCopiesOf(shapeOf(collective, rank()));
        Collective onHost = collective;
        onHost.buffer = pinnedLike(collective.buffer);
        if (!inPlace)
            onHost.output = pinnedLike(collective.output);
        part(onHost.buffer, copies.out).copy_(part(collective.buffer, copies.out)); // waits for the stream
        const at::Tensor from = part(inPlace ? onHost.buffer : onHost.output, copies.back);
        const at::Tensor to = part(inPlace ? collective.buffer : collective.output, copies.back);
        const std::shared_ptr<Transfer> transfer = m_mpi->start(std::move(onHost), overlap);
        return std::make_unique<DeferredTransfer>([transfer, from, to] {
            const double waiting = transfer->wait();
            // libtorch does not reuse a pinned block before the copies out of it are done.
            to.copy_(from, /*non_blocking=*/true);
            return waiting;
        });
    }

    std::shared_ptr<Transport> m_mpi;
    bool m_cudaAware;
};

} // namespace

std::shared_ptr<Transport> connectNccl(std::shared_ptr<Transport> mpi, at::Device device, double timeoutSeconds) {
    return std::make_shared<NcclTransport>(std::move(mpi), std::make_shared<NcclSession>(device, timeoutSeconds));
}

std::shared_ptr<Transport> connectMpiForGpus(std::shared_ptr<Transport> mpi, bool cudaAware) {
    if (cudaAware && mpiLacksCudaSupport())
        refuse("cuda_aware is set, but this Open MPI was built without CUDA support; unset it, or use NCCL");
    return std::make_shared<GpuMpiTransport>(std::move(mpi), cudaAware);
}

} // namespace shardscope::training
