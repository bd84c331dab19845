#include "tests/gpu/simulated_gpu.h"

#include "kernels/float16.h"

#include <cmath>
#include <stdexcept>
#include <type_traits>

namespace shardscope::testing {
namespace {

using namespace kernels;

struct Grid {
    unsigned thread = 0;
    unsigned threads = 0;
    /// These are the ballots of the running warp, and how many of them the running thread has passed.
    std::vector<unsigned>* ballots = nullptr;
    std::size_t passed = 0;
} grid;

unsigned threadIndex() {
    return grid.thread;
}

unsigned threadCount() {
    return grid.threads;
}

unsigned ballot(bool vote) {
    if (grid.passed == grid.ballots->size())
        grid.ballots->push_back(0);
    return (*grid.ballots)[grid.passed++] |= (vote ? 1U : 0U) << grid.thread % 32;
}

constexpr auto widenHalf = fromFloat16;
constexpr auto narrowHalf = toFloat16;

#define SHARDSCOPE_THREAD inline
#include "kernels/optimizer_warps-inl.h"

bool runCurrentThread(const Pass& pass) {
    return std::visit(
        [](const auto& chosen) {
            isAligned(chosen) ? runThread<true>(chosen) : runThread<false>(chosen);
            return isAligned(chosen);
        },
        pass);
}

} // namespace

bool runOnSimulatedGpu(unsigned warps, std::vector<std::byte>& block, const std::function<Pass(std::byte*)>& passOn) {
    // A lane needs the votes of later lanes too, so a rehearsal on a copy collects them.
    std::vector<std::vector<unsigned>> ballots(warps);
    std::vector<std::byte> copy = block;
    bool vectors = false;
    for (std::byte* memory : {copy.data(), block.data()}) {
        const Pass pass = passOn(memory);
        for (unsigned thread = 0; thread < warps * warpLanes; ++thread) {
            grid = {thread, warps * warpLanes, &ballots[thread / warpLanes]};
            vectors = runCurrentThread(pass);
            if (grid.passed != grid.ballots->size())
                throw std::logic_error("a lane left its warp before a ballot");
        }
    }
    return vectors;
}

void runSimulatedThread(unsigned thread, unsigned threads, const Pass& pass) {
    grid = {thread, threads};
    runCurrentThread(pass);
}

} // namespace shardscope::testing
