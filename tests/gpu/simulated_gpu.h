#pragma once

// Runs the CUDA kernels' own per-thread code on the CPU, one thread after another. It traps on a misaligned vector.

#include "kernels/optimizer.h"

#include <cstddef>
#include <functional>
#include <vector>

namespace shardscope::testing {

/// A PassRunner for a grid of that many warps. Throws if the lanes of a warp would part before a ballot.
/// Returns whether the pass went by vectors.
bool runOnSimulatedGpu(unsigned warps, std::vector<std::byte>& block,
                       const std::function<kernels::Pass(std::byte*)>& passOn);

/// One thread's share of a pass without ballots.
void runSimulatedThread(unsigned thread, unsigned threads, const kernels::Pass& pass);

} // namespace shardscope::testing
