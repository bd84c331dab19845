#pragma once

// Both transports for tensors on a GPU are built on `mpi`, which still carries the tensors that are on the host.

#include "engine/training/collectives/device_plan.h"
#include "engine/training/collectives/transport.h"

namespace shardscope::training {

/// A collective that takes longer than `timeoutSeconds` aborts every group of this process.
std::shared_ptr<Transport> connectNccl(std::shared_ptr<Transport> mpi, at::Device device, double timeoutSeconds);
/// Data goes through pinned host buffers, or with `cudaAware` straight from the device where nothing is summed.
std::shared_ptr<Transport> connectMpiForGpus(std::shared_ptr<Transport> mpi, bool cudaAware);

inline CollectiveShape shapeOf(const Collective& collective, int rank) {
    return {collective.kind, rank, collective.buffer.numel(), collective.counts, collective.outputCounts};
}

} // namespace shardscope::training
