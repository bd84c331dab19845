#pragma once

#include "engine/layout/layout.h"
#include "engine/support/task.h"

#include <limits>
#include <map>
#include <mutex>

namespace shardscope {

/// Checks the CRCs of the records that a conversion reads, from the reads that it makes anyway. Without it, a flipped
/// bit would reach the output under a fresh, valid checksum.
class ChecksumAudit {
public:
    /// The CRC of a run of a record.
    struct Reading {
        FileId file = 0;
        std::int32_t record = 0;
        Index begin = 0;
        Index end = 0;
        std::uint32_t crc = 0;
        SHARDSCOPE_FIELDS(file, record, begin, end, crc)
    };

    /// Records are cut into cells of this size. Processes that read the same cell then have the same reading of it.
    explicit ChecksumAudit(Index cellBytes = std::numeric_limits<Index>::max()) : m_cellBytes(cellBytes) {}

    /// Any thread may call this, in any order and with any overlap.
    void note(FileId file, std::int32_t record, Index offset, std::span<const std::byte> data);
    /// Has finish() read and check a record that nobody else reads.
    void include(FileId file, std::int32_t record) { m_records[{file, record}]; }
    /// Reads what is left of the cells that were touched, and gives them for another process's audit to adopt.
    std::vector<Reading> readings(const Layout& layout, Task& task);
    void adopt(const Reading& reading);
    /// Reads what is left of the records that were touched, and throws at one that does not match.
    void finish(const Layout& layout, Task& task);

private:
    struct Run {
        Index end = 0;
        std::uint32_t crc = 0;
    };
    /// The key is a run's first byte. Neighbours are joined, so memory does not grow with the bytes read.
    using Runs = std::map<Index, Run>;

    static std::vector<Range> gapsIn(const Runs& runs, Range range);
    void insert(Runs& runs, Range range, std::uint32_t crc) const;

    Index m_cellBytes;
    std::mutex m_mutex;
    std::map<std::pair<FileId, std::int32_t>, Runs> m_records;
};

} // namespace shardscope
