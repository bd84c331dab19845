#pragma once

#include "kernels/optimizer.h"

#include <cuda_runtime_api.h>

namespace shardscope::kernels {

/// The size of a grid depends on nothing but the count, so every card adds a sum up in the same order.
inline constexpr int maxCudaBlocks = 8192;

/// Device memory in which a pass's blocks join their sums. It starts as zeros, and serves one stream.
struct CudaWorkspace {
    double sums[2][maxCudaBlocks];
    unsigned finishedBlocks;
};

/// Enqueues one kernel on a stream of the current device, and does not wait for it.
[[nodiscard]] cudaError_t runCuda(const Pass& pass, CudaWorkspace* workspace, cudaStream_t stream);

} // namespace shardscope::kernels
