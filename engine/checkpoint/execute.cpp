#include "engine/checkpoint/execute.h"

#include "engine/checkpoint/checksum_audit.h"
#include "engine/checkpoint/output_writer.h"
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
        FileId file = 0;
        Index chunks = 0;
        std::atomic<Index> next = 0;
        std::mutex opening;
        std::optional<OutputWriter> writer;
    };

    ChunkQueue(const Layout& target, const std::vector<FileId>& files, Index chunkBytes)
        : m_target(target), m_files(files), m_chunkBytes(chunkBytes) {}

    /// Null when all chunks have been handed out.
    std::shared_ptr<Job> take() {
        const std::scoped_lock lock(m_mutex);
        std::erase_if(m_running, [](const auto& job) { return job->next >= job->chunks; });
        if (m_started < m_files.size()) {
            auto job = m_running.emplace_back(std::make_shared<Job>());
            job->file = m_files[m_started++];
            job->chunks = OutputWriter::chunksOf(m_target.files[job->file], m_chunkBytes);
            return job;
        }
        const auto longest =
            std::ranges::max_element(m_running, {}, [](const auto& job) { return job->chunks - job->next; });
        return longest == m_running.end() ? nullptr : *longest;
    }

private:
    const Layout& m_target;
    const std::vector<FileId>& m_files;
    Index m_chunkBytes;
    std::mutex m_mutex;
    std::size_t m_started = 0;
    std::vector<std::shared_ptr<Job>> m_running;
};

void write(const Plan& plan, const std::vector<FileId>& files, const std::function<fs::path(const File&)>& pathOf,
           const ExecuteOptions& options, Task& task) {
    const Layout& target = plan.target().layout;
    const Budget budget = budgetOf(options);
    Index total = 0;
    for (const FileId file : files)
        total += target.files[file].stamp.size;
    task.begin("Writing", total);

    ChecksumAudit audit;
    SourceFiles sources(plan.source(), &audit);
    ChunkQueue queue(target, files, budget.chunkBytes);
    std::atomic<bool> failed = false;
    const auto work = [&] {
        TensorReader reader(sources);
        std::vector<std::byte> buffer(budget.chunkBytes);
        for (auto job = queue.take(); job && !failed; job = queue.take()) {
            if (const std::scoped_lock lock(job->opening); !job->writer)
                job->writer.emplace(plan, job->file, pathOf(target.files[job->file]), budget.chunkBytes, options.sync);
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
    audit.finish(plan.source(), task);
}

} // namespace

Index bufferBytes(const ExecuteOptions& options) {
    const Budget budget = budgetOf(options);
    return budget.workers * budget.chunkBytes * chunksPerWorker;
}

void writeFiles(const Plan& plan, const std::vector<FileId>& files, const fs::path& folder,
                const ExecuteOptions& options, Task& task) {
    write(plan, files, [&](const File& file) { return folder / file.name; }, options, task);
}

void execute(const Plan& plan, const fs::path& destination, const ExecuteOptions& options, Task& task) {
    for (const Finding& obstacle : destinationObstacles(plan.source(), destination, plan.outputBytes(), options.force))
        refuse("{}. {}", obstacle.message, obstacle.advice);
    Staging staging(destination);
    std::vector<FileId> files(plan.target().layout.files.size());
    std::iota(files.begin(), files.end(), 0);
    const auto pathOf = [&](const File& file) {
        return plan.target().singleFile ? staging.output() : staging.output() / file.name;
    };
    write(plan, files, pathOf, options, task);
    task.checkCancelled();
    staging.publish(options.force, options.sync);
}

} // namespace shardscope
