#pragma once

// The CUDA kernels' own per-thread code runs here on the CPU, one thread after another. A misaligned vector traps.

#include "kernels/optimizer.h"

#include <cstddef>
#include <functional>
#include <vector>

namespace shardscope::testing {

/// This PassRunner has a grid of that many warps, and throws if the lanes of a warp would part before a ballot.
/// The result tells whether the pass went by vectors.
bool runOnSimulatedGpu(unsigned warps, std::vector<std::byte>& block,
                       const std::function<kernels::Pass(std::byte*)>& passOn);

/// This runs one thread's part of a pass without ballots.
void runSimulatedThread(unsigned thread, unsigned threads, const kernels::Pass& pass);

} // namespace shardscope::testing
