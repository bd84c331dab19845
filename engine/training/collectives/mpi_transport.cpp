#include "engine/training/collectives/mpi_transport.h"

#include "engine/training/collectives/host_transport.h"
#include "engine/training/collectives/mpi_exchange.h"
#include "engine/training/collectives/stopwatch.h"

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

#include <thread>

namespace shardscope::training {
namespace {

/// Open MPI moves data only while it is being called, so overlap takes a thread.
class MpiTransport final : public HostTransport {
public:
    explicit MpiTransport(MPI_Comm group) : m_group(group) {
        checkMpi(MPI_Comm_rank(group, &m_rank));
        checkMpi(MPI_Comm_size(group, &m_size));
    }

    int rank() const override { return m_rank; }
    int size() const override { return m_size; }

    std::unique_ptr<Transfer> start(Collective collective, bool overlap) override {
        const Index elements =
            std::max(collective.buffer.numel(), collective.output.defined() ? collective.output.numel() : 0);
        if (elements > maxCollectiveElements)
            refuse("one {} would move {} elements, and MPI's limit is {}", nameOf(collective.kind), elements,
                   maxCollectiveElements);
        return HostTransport::start(std::move(collective), overlap);
    }

    std::shared_ptr<Transport> split(int color) override {
        drain();
        MPI_Comm part = MPI_COMM_NULL;
        checkMpi(MPI_Comm_split(m_group, color, m_rank, &part));
        return std::make_shared<MpiTransport>(part);
    }

private:
    /// MPI itself would spin while it waits, taking a core from the very rank that it waits for.
    bool meet(Index signature) const override {
        Index extremes[] = {signature, -signature};
        MPI_Request request = MPI_REQUEST_NULL;
        checkMpi(MPI_Iallreduce(MPI_IN_PLACE, extremes, 2, MPI_INT64_T, MPI_MAX, m_group, &request));
        const Stopwatch waited;
        for (int done = 0; checkMpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE)), done == 0;)
            if (const double seconds = waited.seconds(); seconds > 100e-6)
                std::this_thread::sleep_for(std::chrono::duration<double>(std::min(seconds / 32, 1e-3)));
        return extremes[0] == -extremes[1];
    }

    void exchange(const Collective& collective) const override { training::exchange(m_group, collective); }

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
    HostTransport::drain();
    MPI_Finalize();
}

void abortMpi(int status) {
    // The progress thread may be inside MPI, which rules out MPI_Abort. Launchers end all ranks when one exits so.
    std::fflush(nullptr);
    std::_Exit(status);
}

} // namespace shardscope::training
