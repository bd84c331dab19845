#pragma once

// A sweep passes over many tensors on all cores. Its result does not depend on how threads were scheduled.

#include "engine/layout/prefetch.h"

#include <deque>
#include <functional>

namespace shardscope {

/// A few chunks of floats fit a core's cache, so that each byte crosses the memory bus once.
inline constexpr Index chunkElements = Index{1} << 16;

/// A range of elements of the caller's item number `item`.
struct SweepRange {
    std::size_t item = 0;
    Range range;
};

/// Adds one chunk's result to the total. These run one at a time, in the order of the chunks.
using Fold = std::function<void()>;

/// Says what the work on a chunk reads from these files, so that a distant store can send it ahead.
struct SweepSource {
    SourceFiles& files;
    std::function<void(const SweepRange& chunk, Scout& scout)> rehearse;
};

/// Cuts each stretch into chunks and calls `work(chunk, worker)` for each, with `worker` below workerCount().
void sweep(const std::vector<SweepRange>& stretches, const std::vector<SweepSource>& sources,
           const std::function<Fold(const SweepRange& chunk, int worker)>& work, Index chunkSize = chunkElements);

/// Makes one `T(arguments...)` for each worker.
template <class T, class... Arguments>
std::deque<T> perWorker(Arguments&&... arguments) {
    std::deque<T> items;
    for (int worker = workerCount(); worker > 0; --worker)
        items.emplace_back(arguments...);
    return items;
}

} // namespace shardscope
