#include "engine/conversion/budget.h"

#include "engine/layout/read_ahead.h"
#include "engine/storage/s3/uploads.h"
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

/// A destination that is not distant takes no parts.
Index largestPartOf(const Plan& plan, const Location& destination) {
    Index part = 0;
    if (destination.isDistant())
        for (const File& file : plan.target().layout.files)
            part = std::max(part, std::min(file.stamp.size, s3::partBytesOf(file.stamp.size)));
    return part;
}

int mostWorkersFor(const Layout& source) {
    return std::max(workerCount(), isDistant(source) ? distantWorkers : 1);
}

Index leastFor(Index part) {
    return smallestChunk * chunksPerWorker + (openParts + 1) * part;
}

/// Estimates what writing holds besides its buffers.
Index bookkeepingOf(const Plan& plan, const Location& destination) {
    constexpr Index bytesPerRecord = 160;
    constexpr Index bytesPerFill = 320;
    constexpr Index bytesPerWindow = 96;
    constexpr Index usualWindows = 3;
    const Layout& source = plan.source();
    const Layout& target = plan.target().layout;
    Index records = 0;
    for (const File& file : source.files)
        records += std::ssize(file.records);
    Index fills = 0;
    for (const Tensor& tensor : target.tensors)
        fills += std::ssize(tensor.contents);
    const bool usesNetwork = isDistant(source) || destination.isDistant();
    const Index workers = mostWorkersFor(source);
    const Index windows = std::ssize(source.files) * usualWindows * (ReadAhead::windowBytesOf(source) + bytesPerWindow);
    // Stacks, connections, what the allocator keeps, and the bands of an edit that transposes.
    const Index fixed = Index{8 + (usesNetwork ? 32 : 0) + (source.edits || !source.mapping.empty() ? 96 : 0)} << 20;
    return fixed + records * bytesPerRecord + workers * windows +
           std::min(workers, std::ssize(target.files)) * fills * bytesPerFill;
}

} // namespace

WriteOptions ProcessBudget::forBuffers(const Plan& plan, const Location& destination) {
    const MemoryUse use = memoryUse();
    // A long-lived process may have had its peak in earlier work.
    const Index planning = use.peak > m_peakBefore ? use.peak : use.resident;
    const Index held = use.resident + bookkeepingOf(plan, destination);
    WriteOptions options = m_options;
    if (options.memory) {
        const Index least = leastFor(largestPartOf(plan, destination));
        requireMemory(std::max(planning, held + least), options.memory);
        *options.memory -= held;
    }
    m_total = std::max(planning, held + budgetOf(plan, destination, options).total);
    return options;
}

Budget budgetOf(const Plan& plan, const Location& destination, const WriteOptions& options) {
    const bool fetches = isDistant(plan.source());
    const Index part = largestPartOf(plan, destination);
    const Index least = leastFor(part);
    const Index memory = options.memory.value_or(std::max(Index{fetches ? 384 : 256} << 20, 2 * least));
    if (memory < least)
        refuse("the memory budget must be at least {}", formatBytes(least));
    // A small job needs less. Each of its files counts as a block, and each window may hold all of its source.
    Index sourceBytes = 0;
    for (const File& file : plan.source().files)
        sourceBytes += std::max(file.stamp.size, largestChunk);
    const Index outputBytes = plan.outputBytes() + std::ssize(plan.target().layout.files) * largestChunk;
    Budget budget{.prefetchBytes = fetches ? std::min((memory - least) / 2, 3 * sourceBytes) : 0,
                  .uploadBytes = part == 0 ? 0 : part + std::min((memory - least) / 4, outputBytes)};
    // A fetched byte lies in the library's buffer for a moment too.
    const Index others = budget.prefetchBytes * 5 / 4 + budget.uploadBytes + openParts * part;
    budget.chunkBytes = std::min(largestChunk, (memory - others) / chunksPerWorker / smallestChunk * smallestChunk);
    budget.workers = static_cast<int>(
        std::min<Index>(mostWorkersFor(plan.source()), (memory - others) / (budget.chunkBytes * chunksPerWorker)));
    budget.total = others + budget.workers * budget.chunkBytes * chunksPerWorker;
    return budget;
}

} // namespace shardscope
