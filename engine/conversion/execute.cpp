#include "engine/conversion/execute.h"

#include "engine/conversion/destination.h"
#include "engine/formats/members.h"
#include "engine/support/background_check.h"

#include <numeric>

namespace shardscope {
namespace {

/// Hands out chunks. Writes to one local file wait for each other, so workers share a file only when none is left to
/// start. With a distant store they go through the files in order, which keeps few fetched blocks and parts in memory.
class ChunkQueue {
public:
    struct Work {
        FileSpan span;
        /// This counts the chunks of the spans before it.
        Index firstStep = 0;
        Index chunks = 0;
        std::atomic<Index> next = 0;
        std::mutex opening;
        std::optional<OutputWriter> writer;
    };

    ChunkQueue(const std::vector<FileSpan>& spans, Index chunkBytes, bool inOrder)
        : m_spans(spans), m_inOrder(inOrder) {
        for (const FileSpan& span : spans)
            m_firstSteps.push_back(m_firstSteps.back() + OutputWriter::chunksOf(span, chunkBytes));
    }

    /// A step is a chunk's number among those of all spans.
    Index steps() const { return m_firstSteps.back(); }
    std::pair<const FileSpan&, Index> chunkAt(Index step) const {
        const auto span = std::ranges::upper_bound(m_firstSteps, step) - m_firstSteps.begin() - 1;
        return {m_spans[span], step - m_firstSteps[span]};
    }

    /// Returns null when all chunks have been handed out.
    std::shared_ptr<Work> take() {
        const std::scoped_lock lock(m_mutex);
        std::erase_if(m_running, [](const auto& work) { return work->next >= work->chunks; });
        if (m_started < m_spans.size() && (!m_inOrder || m_running.empty())) {
            auto work = m_running.emplace_back(std::make_shared<Work>());
            work->firstStep = m_firstSteps[m_started];
            work->span = m_spans[m_started++];
            work->chunks = m_firstSteps[m_started] - work->firstStep;
            return work;
        }
        const auto longest =
            std::ranges::max_element(m_running, {}, [](const auto& work) { return work->chunks - work->next; });
        return longest == m_running.end() ? nullptr : *longest;
    }

private:
    const std::vector<FileSpan>& m_spans;
    bool m_inOrder;
    std::vector<Index> m_firstSteps{0};
    std::mutex m_mutex;
    std::size_t m_started = 0;
    std::vector<std::shared_ptr<Work>> m_running;
};

/// The result lacks its readings, which are in `audit`.
WriteResult write(const Plan& plan, const std::vector<FileSpan>& spans, const Location& output, ChecksumAudit& audit,
                  const WriteOptions& options, Task& task, const BackgroundCheck* check = nullptr) {
    const Budget budget = budgetOf(plan, output, options);
    WriteResult result;
    for (const FileSpan& span : spans)
        result.bytes += span.bytes.size();
    task.begin("Writing", result.bytes);

    SourceFiles sources(plan.source(), &audit);
    ChunkQueue queue(spans, budget.chunkBytes, isDistant(plan.source()) || output.isDistant());
    std::vector<Fill> fillsAhead;
    const auto rehearseStep = [&](Index step, Scout& scout) {
        const auto [span, chunk] = queue.chunkAt(step);
        if (chunk == 0)
            fillsAhead = plan.fillsOf(span.file);
        rehearse(plan.target().layout.files[span.file], fillsAhead,
                 OutputWriter::bytesOfChunk(span, budget.chunkBytes, chunk), scout);
    };
    Prefetch prefetch(sources, queue.steps(), rehearseStep, budget.prefetchBytes);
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
            for (Index chunk = work->next++; chunk < work->chunks && !failed; chunk = work->next++) {
                if (check)
                    check->poll();
                prefetch.reach(work->firstStep + chunk);
                task.advance(work->writer->writeChunk(chunk, reader, buffer.data()));
            }
        }
    };
    parallelFor(
        budget.workers,
        [&](Index, int) {
            try {
                writeChunks();
            } catch (const Error& error) {
                // A change is the likelier cause of a short read, and the clearer message.
                if (!failed.exchange(true) && error.kind() != Error::Kind::Cancelled)
                    sources.checkUnchanged();
                throw;
            } catch (...) {
                failed = true;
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

OutputOptions outputOptionsOf(const Plan& plan, const Location& destination, const WriteOptions& options) {
    return {[](std::string_view name) { return precedenceOf(name, false); },
            budgetOf(plan, destination, options).uploadBytes};
}

Location locationIn(const Location& output, const Plan& plan, const File& file) {
    return plan.target().singleFile ? output : output / file.name;
}

void writeFiles(const Plan& plan, const std::vector<FileId>& files, const Location& output, const WriteOptions& options,
                Task& task, const BackgroundCheck* check) {
    std::vector<FileSpan> spans;
    spans.reserve(files.size());
    for (const FileId file : files)
        spans.push_back({file, {0, plan.target().layout.files[file].stamp.size}});
    ChecksumAudit audit;
    write(plan, spans, output, audit, options, task, check);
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

void execute(const Plan& plan, const Location& destination, const WriteOptions& options, Task& task,
             const BackgroundCheck* check) {
    for (const Finding& obstacle : plan.target().obstacles)
        refuse("{}. {}", obstacle.message, obstacle.advice);
    for (const Finding& obstacle : destinationObstacles(plan.source(), destination, plan.totalBytes(), options.force))
        refuse("{}. {}", obstacle.message, obstacle.advice);
    const std::unique_ptr<Output> output =
        destination.store().beginOutput(destination, outputOptionsOf(plan, destination, options));
    for (const Plan* each : plan.withOthers()) {
        std::vector<FileId> files(each->target().layout.files.size());
        std::iota(files.begin(), files.end(), 0);
        writeFiles(*each, files, output->location(), options, task, check);
    }
    if (check)
        check->finish(task);
    task.checkCancelled();
    commit(*output, plan, options);
}

void commit(Output& output, const Plan& plan, const WriteOptions& options) {
    output.commit(options.force ? replacingCheckpoint(plan.target().layout.state.step) : nullptr, options.sync);
}

} // namespace shardscope
