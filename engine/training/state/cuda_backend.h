#pragma once

// This is all that training needs of CUDA. A build without it compiles no_cuda.cpp instead.

#include "engine/messages/device_report.h"
#include "engine/messages/run_config.h"
#include "engine/training/collectives/transport.h"
#include "kernels/optimizer.h"

namespace shardscope::training::cuda {

/// Works without a driver and without MPI.
DeviceReport report();
/// Makes this rank's GPU the current one, or refuses with the reason.
at::Device select(int localRank);
/// Connects NCCL, or MPI for device tensors, as the config asks. CPU tensors still go through `mpi`.
std::shared_ptr<Transport> connect(std::shared_ptr<Transport> mpi, at::Device device, const RunConfig& config);

/// Returns a name such as "NVIDIA H100".
std::string nameOf(at::Device device);
/// Runs the pass on libtorch's current stream.
void run(at::Device device, const kernels::Pass& pass);
/// Returns the most tensor bytes that were live since the last call.
Index takePeakBytes(at::Device device);

} // namespace shardscope::training::cuda
