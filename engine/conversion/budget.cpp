#include "engine/conversion/budget.h"

#include "engine/storage/shared_store.h"
#include "engine/support/task.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

/// A chunk that stays in the core's cache between its read and its write is faster than a larger one.
constexpr Index largestChunk = 512 << 10;
constexpr Index smallestChunk = 4 << 10;
/// A worker holds its chunk, and the reader's buffers for conversion, strided reads and sums of replicas.
constexpr Index chunksPerWorker = 8;
/// What the scout cannot foresee is read by the workers, which then mostly wait.
constexpr int distantWorkers = 8;
/// One part of an upload waits for a record's CRC, and the workers fill two more.
constexpr Index openParts = 3;

Index largestPartOf(const Plan& plan) {
    Index part = 0;
    for (const File& file : plan.target().layout.files)
        part = std::max(part,
                        std::min(file.stamp.size,
                                 dynamic_cast<const SharedStore&>(*objectStore()).cutUnitOf(file.stamp.size, false)));
    return part;
}

} // namespace

Budget budgetOf(const Plan& plan, const Location& destination, const WriteOptions& options) {
    const bool fetches = isDistant(plan.source());
    const Index part = destination.isDistant() ? largestPartOf(plan) : 0;
    const Index least = smallestChunk * chunksPerWorker + (openParts + 1) * part;
    const Index memory = options.memory.value_or(std::max(Index{256} << 20, 2 * least));
    if (memory < least)
        refuse("the memory budget must be at least {}", formatBytes(least));
    // A fetched byte lies in the library's buffer for a moment too.
    Budget budget{.prefetchBytes = fetches ? (memory - least) / 2 : 0,
                  .uploadBytes = part == 0 ? 0 : part + (memory - least) / 4};
    const Index others = budget.prefetchBytes * 5 / 4 + budget.uploadBytes + openParts * part;
    budget.chunkBytes = std::min(largestChunk, (memory - others) / chunksPerWorker / smallestChunk * smallestChunk);
    budget.workers = static_cast<int>(std::min<Index>(std::max(workerCount(), fetches ? distantWorkers : 1),
                                                      (memory - others) / (budget.chunkBytes * chunksPerWorker)));
    budget.total = others + budget.workers * budget.chunkBytes * chunksPerWorker;
    return budget;
}

} // namespace shardscope
