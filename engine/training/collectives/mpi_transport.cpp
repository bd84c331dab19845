#include "engine/training/collectives/mpi_transport.h"

#include "engine/training/stopwatch.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/thread_pool.h>
#include <mpi.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

#include <future>
#include <numeric>
#include <thread>

namespace shardscope::training {
namespace {

using Clock = std::chrono::steady_clock;
using enum Collective::Kind;

void check(int status) {
    if (status == MPI_SUCCESS)
        return;
    char text[MPI_MAX_ERROR_STRING];
    int length = 0;
    MPI_Error_string(status, text, &length);
    fail("MPI failed: {}", std::string_view(text, length));
}

/// MPI has no 16-bit floats.
template <at::ScalarType Type>
MPI_Op halfSum() {
    static const MPI_Op sum = [] {
        MPI_Op made = MPI_OP_NULL;
        check(MPI_Op_create(
            [](void* from, void* to, int* count, MPI_Datatype*) {
                at::from_blob(to, {*count}, Type).add_(at::from_blob(from, {*count}, Type));
            },
            1, &made));
        return made;
    }();
    return sum;
}

std::pair<MPI_Datatype, MPI_Op> typeAndSum(const at::Tensor& tensor) {
    switch (tensor.scalar_type()) {
    case at::kFloat:
        return {MPI_FLOAT, MPI_SUM};
    case at::kDouble:
        return {MPI_DOUBLE, MPI_SUM};
    case at::kHalf:
        return {MPI_UINT16_T, halfSum<at::kHalf>()};
    case at::kBFloat16:
        return {MPI_UINT16_T, halfSum<at::kBFloat16>()};
    case at::kLong:
        return {MPI_INT64_T, MPI_SUM};
    case at::kByte:
        return {MPI_UINT8_T, MPI_SUM};
    default:
        refuse("tensors of type {} cannot be sent", c10::toString(tensor.scalar_type()));
    }
}

struct Parts {
    explicit Parts(const std::vector<Index>& elements)
        : counts(elements.begin(), elements.end()), starts(elements.size()) {
        std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), 0);
    }
    std::vector<int> counts;
    std::vector<int> starts;
};

/// Returns once every rank has arrived, and has asked for the same thing. MPI itself would spin while it waits, taking
/// a core from the very rank that it waits for.
void meet(MPI_Comm group, const Collective& collective) {
    const Index size = collective.kind == AllToAll ? 0 : collective.buffer.numel();
    const Index signature = size * 4 + static_cast<Index>(collective.kind);
    Index extremes[] = {signature, -signature};
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Iallreduce(MPI_IN_PLACE, extremes, 2, MPI_INT64_T, MPI_MAX, group, &request));
    const Stopwatch waited;
    for (int done = 0; check(MPI_Test(&request, &done, MPI_STATUS_IGNORE)), done == 0;)
        if (const double seconds = waited.seconds(); seconds > 100e-6)
            std::this_thread::sleep_for(std::chrono::duration<double>(std::min(seconds / 32, 1e-3)));
    if (extremes[0] != -extremes[1])
        fail("the ranks ask for different collectives; each must call the same blocks in the same order");
}

/// Each part goes once around the ring and ends at its owner, in segments that are added while they are in the cache.
/// MPI_Reduce_scatter first copies the whole buffer, and takes three times as long.
void reduceScatter(MPI_Comm group, int rank, const at::Tensor& buffer, const Parts& parts) {
    const int ranks = static_cast<int>(parts.counts.size());
    const Index segment = (512 << 10) / buffer.element_size();
    const Index longest = std::ranges::max(parts.counts);
    const at::Tensor arrived = buffer.new_empty({std::min(segment, longest)});
    const MPI_Datatype type = typeAndSum(buffer).first;
    const auto neighbour = [&](int distance) { return (rank + distance + ranks) % ranks; };
    for (Index begin = 0; begin < longest; begin += segment) {
        const auto segmentOf = [&](int owner) {
            const Index count = parts.counts[owner];
            return buffer.narrow(0, parts.starts[owner] + std::min(begin, count),
                                 std::clamp(count - begin, {}, segment));
        };
        for (int hop = 1; hop < ranks; ++hop) {
            const at::Tensor sent = segmentOf(neighbour(-hop));
            const at::Tensor sum = segmentOf(neighbour(-hop - 1));
            check(MPI_Sendrecv(sent.data_ptr(), static_cast<int>(sent.numel()), type,
                               sent.numel() > 0 ? neighbour(1) : MPI_PROC_NULL, 0, arrived.data_ptr(),
                               static_cast<int>(sum.numel()), type, sum.numel() > 0 ? neighbour(-1) : MPI_PROC_NULL, 0,
                               group, MPI_STATUS_IGNORE));
            sum.add_(arrived.narrow(0, 0, sum.numel()));
        }
    }
}

void move(MPI_Comm group, int rank, const Collective& collective) {
    const auto [type, sum] = typeAndSum(collective.buffer);
    auto* data = static_cast<std::byte*>(collective.buffer.data_ptr());
    const Parts parts(collective.counts);
    switch (collective.kind) {
    case AllReduce:
        return check(MPI_Allreduce(MPI_IN_PLACE, data, static_cast<int>(collective.buffer.numel()), type, sum, group));
    case ReduceScatter:
        return reduceScatter(group, rank, collective.buffer, parts);
    case AllGather:
        return check(
            MPI_Allgatherv(MPI_IN_PLACE, 0, type, data, parts.counts.data(), parts.starts.data(), type, group));
    case AllToAll: {
        const Parts from(collective.outputCounts);
        // Open MPI refuses a null buffer even for no elements.
        std::byte nothing[2];
        void* output = collective.output.data_ptr();
        return check(MPI_Alltoallv(data ? data : nothing, parts.counts.data(), parts.starts.data(), type,
                                   output ? output : nothing + 1, from.counts.data(), from.starts.data(), type, group));
    }
    }
}

/// Open MPI moves data only while it is being called, so overlap takes a thread. One serves all groups, in order.
c10::ThreadPool& courier() {
    static auto* thread = new c10::ThreadPool(1); // never joined: it may be blocked when the rank fails
    return *thread;
}

class MpiTransfer final : public Transfer {
public:
    /// `met` gives the time at which the last rank arrived.
    explicit MpiTransfer(std::future<Clock::time_point> met) : m_met(std::move(met)) {}

    double wait() override {
        const Clock::time_point called = Clock::now();
        return std::max(0.0, std::chrono::duration<double>(m_met.get() - called).count());
    }

private:
    std::future<Clock::time_point> m_met;
};

class MpiTransport final : public Transport {
public:
    explicit MpiTransport(MPI_Comm group) : m_group(group) {
        check(MPI_Comm_rank(group, &m_rank));
        check(MPI_Comm_size(group, &m_size));
    }

    int rank() const override { return m_rank; }
    int size() const override { return m_size; }

    std::unique_ptr<Transfer> start(Collective collective, bool overlap) override {
        auto work = [group = m_group, rank = m_rank, collective = std::move(collective)]() mutable {
            // The tensors are let go before the waiter wakes, so that their memory is free when it goes on.
            const Collective held = std::move(collective);
            meet(group, held);
            const Clock::time_point met = Clock::now();
            if (held.kind == AllToAll || held.buffer.numel() > 0)
                move(group, rank, held);
            return met;
        };
        if (!overlap)
            return std::make_unique<MpiTransfer>(std::async(std::launch::deferred, [work = std::move(work)]() mutable {
                courier().waitWorkComplete();
                return work();
            }));
        const auto task = std::make_shared<std::packaged_task<Clock::time_point()>>(std::move(work));
        auto transfer = std::make_unique<MpiTransfer>(task->get_future());
        courier().run([task] { (*task)(); });
        return transfer;
    }

    std::shared_ptr<Transport> split(int color) override {
        courier().waitWorkComplete();
        MPI_Comm part = MPI_COMM_NULL;
        check(MPI_Comm_split(m_group, color, m_rank, &part));
        return std::make_shared<MpiTransport>(part);
    }

private:
    MPI_Comm m_group;
    int m_rank = 0;
    int m_size = 1;
};

} // namespace

MpiWorld startMpi() {
    int provided = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
    if (provided < MPI_THREAD_SERIALIZED)
        refuse("this MPI library cannot be called from a second thread");
    check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    MPI_Comm host = MPI_COMM_NULL;
    check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host));
    const MpiTransport neighbours(host);
    return {std::make_shared<MpiTransport>(MPI_COMM_WORLD), neighbours.rank(), neighbours.size()};
}

bool mpiLacksCudaSupport() {
#ifdef OMPI_HAVE_MPI_EXT_CUDA
    return MPIX_Query_cuda_support() == 0;
#else
    return false;
#endif
}

void finishMpi() {
    courier().waitWorkComplete();
    MPI_Finalize();
}

void abortMpi(int status) {
    // The courier may be inside MPI, which rules out MPI_Abort. Launchers end a job when one rank exits like this.
    std::fflush(nullptr);
    std::_Exit(status);
}

} // namespace shardscope::training
