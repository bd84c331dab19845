#include "engine/checkpoint/execute.h"

#include "engine/checkpoint/staging.h"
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

Budget budgetOf(const ExecuteOptions& options) {
    if (options.memory < smallestChunk * chunksPerWorker)
        refuse("the memory budget must be at least {}", formatBytes(smallestChunk * chunksPerWorker));
    const Index chunk = std::min(largestChunk, options.memory / chunksPerWorker / smallestChunk * smallestChunk);
    return {static_cast<int>(std::min<Index>(workerCount(), options.memory / (chunk * chunksPerWorker))), chunk};
}

/// Hands out chunks. Writes to one file wait for each other, so workers share a file only when none is left to start.
class ChunkQueue {
public:
    struct Job {
        FileSpan span;
        Index chunks = 0;
        std::atomic<Index> next = 0;
        std::mutex opening;
        std::optional<OutputWriter> writer;
    };

    ChunkQueue(const std::vector<FileSpan>& spans, Index chunkBytes) : m_spans(spans), m_chunkBytes(chunkBytes) {}

    /// Null when all chunks have been handed out.
    std::shared_ptr<Job> take() {
        const std::scoped_lock lock(m_mutex);
        std::erase_if(m_running, [](const auto& job) { return job->next >= job->chunks; });
        if (m_started < m_spans.size()) {
            auto job = m_running.emplace_back(std::make_shared<Job>());
            job->span = m_spans[m_started++];
            job->chunks = OutputWriter::chunksOf(job->span, m_chunkBytes);
            return job;
        }
        const auto longest =
            std::ranges::max_element(m_running, {}, [](const auto& job) { return job->chunks - job->next; });
        return longest == m_running.end() ? nullptr : *longest;
    }

private:
    const std::vector<FileSpan>& m_spans;
    Index m_chunkBytes;
    std::mutex m_mutex;
    std::size_t m_started = 0;
    std::vector<std::shared_ptr<Job>> m_running;
};

/// The receipt lacks its readings, which are in `audit`.
Receipt write(const Plan& plan, const std::vector<FileSpan>& spans, const fs::path& output, ChecksumAudit& audit,
              const ExecuteOptions& options, Task& task) {
    const Budget budget = budgetOf(options);
    Receipt receipt;
    for (const FileSpan& span : spans)
        receipt.bytes += span.bytes.size();
    task.begin("Writing", receipt.bytes);

    SourceFiles sources(plan.source(), &audit);
    ChunkQueue queue(spans, budget.chunkBytes);
    std::vector<std::shared_ptr<ChunkQueue::Job>> cut;
    std::mutex cutMutex;
    const auto open = [&](const std::shared_ptr<ChunkQueue::Job>& job) {
        const fs::path path = pathIn(output, plan, plan.target().layout.files[job->span.file]);
        if (!job->writer.emplace(plan, job->span, path, budget.chunkBytes, options.sync).writesWholeFile()) {
            const std::scoped_lock lock(cutMutex);
            cut.push_back(job);
        }
    };
    std::atomic<bool> failed = false;
    const auto work = [&] {
        TensorReader reader(sources);
        std::vector<std::byte> buffer(budget.chunkBytes);
        for (auto job = queue.take(); job && !failed; job = queue.take()) {
            if (const std::scoped_lock lock(job->opening); !job->writer)
                open(job);
            for (Index chunk = job->next++; chunk < job->chunks && !failed; chunk = job->next++)
                task.advance(job->writer->writeChunk(chunk, reader, buffer.data()));
        }
    };
    parallelFor(
        budget.workers,
        [&](Index, int) {
            try {
                work();
            } catch (...) {
                failed = true;
                sources.checkUnchanged(); // the likelier cause of a short read, and the clearer message
                throw;
            }
        },
        budget.workers);
    sources.checkUnchanged();
    for (const auto& job : cut)
        receipt.cutFiles.push_back({job->span.file, job->writer->crcs()});
    return receipt;
}

} // namespace

Index bufferBytes(const ExecuteOptions& options) {
    const Budget budget = budgetOf(options);
    return budget.workers * budget.chunkBytes * chunksPerWorker;
}

fs::path pathIn(const fs::path& output, const Plan& plan, const File& file) {
    return plan.target().singleFile ? output : output / file.name;
}

void writeFiles(const Plan& plan, const std::vector<FileId>& files, const fs::path& output,
                const ExecuteOptions& options, Task& task) {
    std::vector<FileSpan> spans;
    spans.reserve(files.size());
    for (const FileId file : files)
        spans.push_back({file, {0, plan.target().layout.files[file].stamp.size}});
    ChecksumAudit audit;
    write(plan, spans, output, audit, options, task);
    audit.finish(plan.source(), task);
}

Receipt writeSpans(const Plan& plan, const std::vector<FileSpan>& spans, const fs::path& output,
                   const ExecuteOptions& options, Task& task) {
    // Small cells mean less to read beyond the spans' own inputs, and few cells a short receipt.
    constexpr Index mostCells = 1 << 18;
    Index sourceBytes = 0;
    for (const File& file : plan.source().files)
        sourceBytes += file.stamp.size;
    ChecksumAudit audit(std::max<Index>(1 << 20, sourceBytes / mostCells));
    Receipt receipt = write(plan, spans, output, audit, options, task);
    receipt.readings = audit.readings(plan.source(), task);
    return receipt;
}

void execute(const Plan& plan, const fs::path& destination, const ExecuteOptions& options, Task& task) {
    for (const Finding& obstacle : plan.target().obstacles)
        refuse("{}. {}", obstacle.message, obstacle.advice);
    for (const Finding& obstacle : destinationObstacles(plan.source(), destination, plan.outputBytes(), options.force))
        refuse("{}. {}", obstacle.message, obstacle.advice);
    Staging staging(destination);
    std::vector<FileId> files(plan.target().layout.files.size());
    std::iota(files.begin(), files.end(), 0);
    writeFiles(plan, files, staging.output(), options, task);
    task.checkCancelled();
    staging.publish(options.force, options.sync);
}

} // namespace shardscope
