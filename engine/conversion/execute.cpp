#include "engine/conversion/execute.h"

#include "engine/conversion/destination.h"
#include "engine/support/text.h"

#include <numeric>

namespace shardscope {
namespace {

/// A chunk that stays in the core's cache between its read and its write is faster than a larger one.
constexpr Index largestChunk = 512 << 10;
constexpr Index smallestChunk = 4 << 10;
/// A worker holds its chunk, and the reader's buffers for conversion, strided reads and sums of replicas.
constexpr Index chunksPerWorker = 8;

struct Budget {
    int workers;
    Index chunkBytes;
};

Budget budgetOf(const WriteOptions& options) {
    const Index memory = options.memory.value_or(Index{256} << 20);
    if (memory < smallestChunk * chunksPerWorker)
        refuse("the memory budget must be at least {}", formatBytes(smallestChunk * chunksPerWorker));
    const Index chunk = std::min(largestChunk, memory / chunksPerWorker / smallestChunk * smallestChunk);
    return {static_cast<int>(std::min<Index>(workerCount(), memory / (chunk * chunksPerWorker))), chunk};
}

/// Hands out chunks. Writes to one file wait for each other, so workers share a file only when none is left to start.
class ChunkQueue {
public:
    struct Work {
        FileSpan span;
        Index chunks = 0;
        std::atomic<Index> next = 0;
        std::mutex opening;
        std::optional<OutputWriter> writer;
    };

    ChunkQueue(const std::vector<FileSpan>& spans, Index chunkBytes) : m_spans(spans), m_chunkBytes(chunkBytes) {}

    /// Returns null when all chunks have been handed out.
    std::shared_ptr<Work> take() {
        const std::scoped_lock lock(m_mutex);
        std::erase_if(m_running, [](const auto& work) { return work->next >= work->chunks; });
        if (m_started < m_spans.size()) {
            auto work = m_running.emplace_back(std::make_shared<Work>());
            work->span = m_spans[m_started++];
            work->chunks = OutputWriter::chunksOf(work->span, m_chunkBytes);
            return work;
        }
        const auto longest =
            std::ranges::max_element(m_running, {}, [](const auto& work) { return work->chunks - work->next; });
        return longest == m_running.end() ? nullptr : *longest;
    }

private:
    const std::vector<FileSpan>& m_spans;
    Index m_chunkBytes;
    std::mutex m_mutex;
    std::size_t m_started = 0;
    std::vector<std::shared_ptr<Work>> m_running;
};

/// The result lacks its readings, which are in `audit`.
WriteResult write(const Plan& plan, const std::vector<FileSpan>& spans, const Location& output, ChecksumAudit& audit,
                  const WriteOptions& options, Task& task) {
    const Budget budget = budgetOf(options);
    WriteResult result;
    for (const FileSpan& span : spans)
        result.bytes += span.bytes.size();
    task.begin("Writing", result.bytes);

    SourceFiles sources(plan.source(), &audit);
    ChunkQueue queue(spans, budget.chunkBytes);
    std::vector<std::shared_ptr<ChunkQueue::Work>> cut;
    std::mutex cutMutex;
    const auto open = [&](const std::shared_ptr<ChunkQueue::Work>& work) {
        const Location path = locationIn(output, plan, plan.target().layout.files[work->span.file]);
        if (!work->writer.emplace(plan, work->span, path, budget.chunkBytes, options.sync).writesEntireFile()) {
            const std::scoped_lock lock(cutMutex);
            cut.push_back(work);
        }
    };
    std::atomic<bool> failed = false;
    const auto writeChunks = [&] {
        TensorReader reader(sources);
        std::vector<std::byte> buffer(budget.chunkBytes);
        for (auto work = queue.take(); work && !failed; work = queue.take()) {
            if (const std::scoped_lock lock(work->opening); !work->writer)
                open(work);
            for (Index chunk = work->next++; chunk < work->chunks && !failed; chunk = work->next++)
                task.advance(work->writer->writeChunk(chunk, reader, buffer.data()));
        }
    };
    parallelFor(
        budget.workers,
        [&](Index, int) {
            try {
                writeChunks();
            } catch (...) {
                failed = true;
                sources.checkUnchanged(); // the likelier cause of a short read, and the clearer message
                throw;
            }
        },
        budget.workers);
    sources.checkUnchanged();
    for (const auto& work : cut)
        result.cutFiles.push_back({work->span.file, work->writer->crcs()});
    return result;
}

} // namespace

Index bufferBytes(const WriteOptions& options) {
    const Budget budget = budgetOf(options);
    return budget.workers * budget.chunkBytes * chunksPerWorker;
}

Location locationIn(const Location& output, const Plan& plan, const File& file) {
    return plan.target().singleFile ? output : output / file.name;
}

void writeFiles(const Plan& plan, const std::vector<FileId>& files, const Location& output, const WriteOptions& options,
                Task& task) {
    std::vector<FileSpan> spans;
    spans.reserve(files.size());
    for (const FileId file : files)
        spans.push_back({file, {0, plan.target().layout.files[file].stamp.size}});
    ChecksumAudit audit;
    write(plan, spans, output, audit, options, task);
    audit.finish(plan.source(), task);
}

WriteResult writeSpans(const Plan& plan, const std::vector<FileSpan>& spans, const Location& output,
                       const WriteOptions& options, Task& task) {
    // Small cells mean less to read beyond the spans' own inputs, and few cells keep the result short.
    constexpr Index mostCells = 1 << 18;
    Index sourceBytes = 0;
    for (const File& file : plan.source().files)
        sourceBytes += file.stamp.size;
    ChecksumAudit audit(std::max<Index>(1 << 20, sourceBytes / mostCells));
    WriteResult result = write(plan, spans, output, audit, options, task);
    result.readings = audit.readings(plan.source(), task);
    return result;
}

void execute(const Plan& plan, const Location& destination, const WriteOptions& options, Task& task) {
    for (const Finding& obstacle : plan.target().obstacles)
        refuse("{}. {}", obstacle.message, obstacle.advice);
    for (const Finding& obstacle : destinationObstacles(plan.source(), destination, plan.totalBytes(), options.force))
        refuse("{}. {}", obstacle.message, obstacle.advice);
    const std::unique_ptr<Output> output = destination.store().beginOutput(destination);
    for (const Plan* each : plan.withOthers()) {
        std::vector<FileId> files(each->target().layout.files.size());
        std::iota(files.begin(), files.end(), 0);
        writeFiles(*each, files, output->location(), options, task);
    }
    task.checkCancelled();
    commit(*output, plan, options);
}

void commit(Output& output, const Plan& plan, const WriteOptions& options) {
    output.commit(options.force ? replacingCheckpoint(plan.target().layout.state.step) : nullptr, options.sync);
}

} // namespace shardscope
