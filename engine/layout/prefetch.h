#pragma once

// A request to an object store takes as long as megabytes take to arrive. So work on a distant source is rehearsed
// ahead of itself: a scout notes which bytes each step will read, and those are fetched in large requests, many at
// once.

#include "engine/layout/tensor_reader.h"
#include "engine/support/task.h"
#include "engine/support/thread_pool.h"

#include <map>
#include <shared_mutex>

namespace shardscope {

/// Takes note of reads instead of making them. It computes nothing, so no value can come from it.
class Scout {
public:
    using Notes = std::vector<std::pair<FileId, Range>>;

    explicit Scout(const Layout& layout);

    /// These work like their namesakes in TensorReader and SourceFiles.
    void read(const Values& values, const Slice& slice, Range range);
    void read(const Values& values, Range range) { read(values, *fullSlice(values.tensor.shape), range); }
    void read(FileId file, std::int32_t record, Range bytes);

    Index notedBytes() const { return m_notedBytes; }
    const Notes& notes() const { return m_notes; }

private:
    Notes m_notes;
    Index m_notedBytes = 0;
    SourceFiles m_files;
    TensorReader m_reader;
    std::vector<std::byte> m_scratch;
};

/// While it lives, the files serve reads from what it has fetched. It does nothing for a source that is not distant.
/// A read that the rehearsal misses is only slower.
class Prefetch {
public:
    using Rehearsal = std::function<void(Index step, Scout& scout)>;
    static constexpr Index defaultMemory = 128 << 20;

    /// The steps are rehearsed in order, one at a time.
    Prefetch(SourceFiles& files, Index steps, Rehearsal rehearse, Index memory = defaultMemory);
    ~Prefetch();

    /// A thread calls this before it works on a step. The steps must be handed out in order.
    void reach(Index step);
    /// Copies the bytes of a file if they have been asked for, and otherwise returns false.
    bool serve(FileId file, Index offset, std::span<std::byte> into) const;

private:
    struct Block {
        Index bytes = 0;
        std::shared_ptr<std::byte[]> data;
        std::shared_future<void> arrived;
    };
    /// What a run of steps reads, by file and offset.
    struct Window {
        Index endStep = 0;
        /// All blocks lie in this buffer.
        std::shared_ptr<std::byte[]> buffer;
        Index capacity = 0;
        std::map<std::pair<FileId, Index>, Block> blocks;
    };

    /// Takes over the buffer of a window that is done, as the allocator would keep one for each thread.
    Window nextWindow(Window done);
    std::optional<std::pair<Index, Block>> blockAt(FileId file, Index offset) const;

    SourceFiles& m_files;
    Index m_steps;
    Rehearsal m_rehearse;
    Index m_windowBytes;
    std::mutex m_scouting;
    std::atomic<Index> m_rehearsed = 0;
    /// A thread that reaches this step starts the next window.
    std::atomic<Index> m_due = 0;
    mutable std::shared_mutex m_mutex;
    std::deque<Window> m_windows;
    ThreadPool m_fetchers{distantRequests / 2};
};

} // namespace shardscope
