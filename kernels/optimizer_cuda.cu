#include "kernels/optimizer_cuda.h"

#include "kernels/float16.h"

#include <cub/block/block_reduce.cuh>
#include <cuda_fp16.h>

#include <algorithm>
#include <type_traits>

namespace shardscope::kernels {
namespace gpu {

#define SHARDSCOPE_THREAD __device__ __forceinline__

constexpr int blockThreads = 256;

SHARDSCOPE_THREAD unsigned threadIndex() {
    return blockIdx.x * blockThreads + threadIdx.x;
}

SHARDSCOPE_THREAD unsigned threadCount() {
    return gridDim.x * blockThreads;
}

SHARDSCOPE_THREAD unsigned ballot(bool vote) {
    return __ballot_sync(0xFFFFFFFFU, vote);
}

SHARDSCOPE_THREAD float widenHalf(std::uint16_t half) {
    return __half2float(__ushort_as_half(half));
}

SHARDSCOPE_THREAD std::uint16_t narrowHalf(float value) {
    return __half_as_ushort(__float2half_rn(value));
}

#include "kernels/optimizer_warps-inl.h"

template <class Chosen>
concept Summing = requires(Chosen pass) { pass.sums; };

/// Only the block's first thread gets the sum.
SHARDSCOPE_THREAD double sumOverBlock(double value) {
    using Reduce = cub::BlockReduce<double, blockThreads>;
    __shared__ Reduce::TempStorage storage;
    const double sum = Reduce(storage).Sum(value);
    __syncthreads(); // before the next call reuses the storage
    return sum;
}

/// Whichever block finishes last adds up the sums of all, in the order of the blocks: no atomic touches a sum.
template <int Slots>
SHARDSCOPE_THREAD void addOverGrid(double (&own)[Slots], double* sums, CudaWorkspace* workspace) {
    for (int slot = 0; slot < Slots; ++slot)
        own[slot] = sumOverBlock(own[slot]);
    bool last = false;
    if (threadIdx.x == 0) {
        for (int slot = 0; slot < Slots; ++slot)
            workspace->sums[slot][blockIdx.x] = own[slot];
        __threadfence();
        // The counter wraps to zero at the last block, ready for the next pass.
        last = atomicInc(&workspace->finishedBlocks, gridDim.x - 1) == gridDim.x - 1;
        __threadfence();
    }
    if (__syncthreads_or(last) == 0)
        return;
    for (int slot = 0; slot < Slots; ++slot) {
        double part = 0;
        for (unsigned block = threadIdx.x; block < gridDim.x; block += blockThreads)
            part += __ldcg(&workspace->sums[slot][block]); // past L1, which other blocks' writes do not reach
        const double sum = sumOverBlock(part);
        if (threadIdx.x == 0)
            sums[slot] += sum;
    }
}

template <bool Aligned, class Chosen>
__global__ void __launch_bounds__(blockThreads) passKernel(const Chosen pass, CudaWorkspace* workspace) {
    if constexpr (Summing<Chosen>) {
        double own[std::is_same_v<Chosen, LambMoments> ? 2 : 1] = {};
        Chosen local = pass;
        local.sums = own;
        runThread<Aligned>(local);
        addOverGrid(own, pass.sums, workspace);
    } else {
        runThread<Aligned>(pass);
    }
}

template <class Chosen>
cudaError_t launch(Chosen pass, CudaWorkspace* workspace, cudaStream_t stream) {
    if (pass.count == 0)
        return cudaSuccess;
    const std::int64_t blocks = (pass.count - 1) / (blockThreads * elementsPerThread<Chosen>)+1;
    void* arguments[] = {&pass, &workspace};
    return cudaLaunchKernel(isAligned(pass) ? passKernel<true, Chosen> : passKernel<false, Chosen>,
                            static_cast<unsigned>(std::min<std::int64_t>(blocks, maxCudaBlocks)), blockThreads,
                            arguments, 0, stream);
}

} // namespace gpu

cudaError_t runCuda(const Pass& pass, CudaWorkspace* workspace, cudaStream_t stream) {
    return std::visit([&](const auto& chosen) { return gpu::launch(chosen, workspace, stream); }, pass);
}

} // namespace shardscope::kernels
