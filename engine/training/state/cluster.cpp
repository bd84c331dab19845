#include "engine/training/state/cluster.h"

#include "engine/training/collectives/mpi_transport.h"
#include "engine/training/state/cuda_backend.h"
#include "engine/training/state/device.h"

#include <ATen/Parallel.h>
#include <malloc.h>
#include <sched.h>

#include <thread>

namespace shardscope::training {
namespace {

void shareCores(int localRanks) {
    cpu_set_t allowed;
    if (std::getenv("OMP_NUM_THREADS") != nullptr || ::sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    const int share = static_cast<int>(std::thread::hardware_concurrency()) / localRanks;
    at::set_num_threads(std::clamp(share, 1, CPU_COUNT(&allowed)));
}

/// Every step frees and allocates the same tensors; giving their pages back would fault them in again each time.
void keepFreedMemory() {
    ::mallopt(M_MMAP_THRESHOLD, 32 << 20);
    ::mallopt(M_TRIM_THRESHOLD, 1 << 30);
}

} // namespace

Cluster::Cluster(std::shared_ptr<Transport> transport, at::Device device)
    : m_device(device), m_world(std::in_place, std::move(transport)) {}

Cluster::Cluster(const RunConfig& config) : m_startedMpi(true) {
    keepFreedMemory();
    countHostTensors();
    MpiWorld mpi = startMpi();
    shareCores(mpi.localRanks);
    if (config.device == DeviceChoice::Cuda) {
        m_device = cuda::select(mpi.localRank);
        mpi.transport = cuda::connect(mpi.transport, m_device, config);
    }
    m_world.emplace(mpi.transport);
}

Cluster::~Cluster() {
    if (!m_startedMpi || std::uncaught_exceptions() > 0)
        return;
    m_world.reset();
    finishMpi();
}

} // namespace shardscope::training
