#include "engine/training/collectives/mpi_transport.h"

#include "engine/training/collectives/mpi_exchange.h"
#include "engine/training/collectives/stopwatch.h"

#include <c10/core/thread_pool.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

#include <future>
#include <thread>

namespace shardscope::training {
namespace {

using Clock = std::chrono::steady_clock;
using enum Collective::Kind;

/// Returns once every rank has arrived, and has asked for the same thing. MPI itself would spin while it waits, taking
/// a core from the very rank that it waits for.
void meet(MPI_Comm group, const Collective& collective) {
    const Index size = collective.kind == AllToAll ? 0 : collective.buffer.numel();
    const Index signature = size * 4 + static_cast<Index>(collective.kind);
    Index extremes[] = {signature, -signature};
    MPI_Request request = MPI_REQUEST_NULL;
    checkMpi(MPI_Iallreduce(MPI_IN_PLACE, extremes, 2, MPI_INT64_T, MPI_MAX, group, &request));
    const Stopwatch waited;
    for (int done = 0; checkMpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE)), done == 0;)
        if (const double seconds = waited.seconds(); seconds > 100e-6)
            std::this_thread::sleep_for(std::chrono::duration<double>(std::min(seconds / 32, 1e-3)));
    if (extremes[0] != -extremes[1])
        fail("the ranks ask for different collectives; each must call the same blocks in the same order");
}

/// Open MPI moves data only while it is being called, so overlap takes a thread. One serves all groups, in order.
c10::ThreadPool& progressThread() {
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
        checkMpi(MPI_Comm_rank(group, &m_rank));
        checkMpi(MPI_Comm_size(group, &m_size));
    }

    int rank() const override { return m_rank; }
    int size() const override { return m_size; }

    std::unique_ptr<Transfer> start(Collective collective, bool overlap) override {
        auto work = [group = m_group, collective = std::move(collective)]() mutable {
            // The tensors are let go before the waiter wakes, so that their memory is free when it goes on.
            const Collective held = std::move(collective);
            meet(group, held);
            const Clock::time_point met = Clock::now();
            if (held.kind == AllToAll || held.buffer.numel() > 0)
                exchange(group, held);
            return met;
        };
        if (!overlap)
            return std::make_unique<MpiTransfer>(std::async(std::launch::deferred, [work = std::move(work)]() mutable {
                progressThread().waitWorkComplete();
                return work();
            }));
        const auto task = std::make_shared<std::packaged_task<Clock::time_point()>>(std::move(work));
        auto transfer = std::make_unique<MpiTransfer>(task->get_future());
        progressThread().run([task] { (*task)(); });
        return transfer;
    }

    std::shared_ptr<Transport> split(int color) override {
        progressThread().waitWorkComplete();
        MPI_Comm part = MPI_COMM_NULL;
        checkMpi(MPI_Comm_split(m_group, color, m_rank, &part));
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
    checkMpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
    if (provided < MPI_THREAD_SERIALIZED)
        refuse("this MPI library cannot be called from a second thread");
    checkMpi(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    MPI_Comm host = MPI_COMM_NULL;
    checkMpi(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host));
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
    progressThread().waitWorkComplete();
    MPI_Finalize();
}

void abortMpi(int status) {
    // The progress thread may be inside MPI, which rules out MPI_Abort. Launchers end all ranks when one exits so.
    std::fflush(nullptr);
    std::_Exit(status);
}

} // namespace shardscope::training
