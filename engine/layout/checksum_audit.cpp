#include "engine/layout/checksum_audit.h"

#include "engine/containers/crc32.h"
#include "engine/layout/layout_index.h"
#include "engine/layout/tensor_reader.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

/// Collects ranges of records, to read them only so that an audit sees them.
class Leftovers {
public:
    void add(FileId file, std::int32_t record, const std::vector<Range>& ranges) {
        constexpr Index step = 1 << 20;
        for (const Range range : ranges)
            for (Index at = range.begin; at < range.end; at += step)
                m_reads.emplace_back(file, record, intersect(range, {at, at + step}));
    }

    void read(const Layout& layout, ChecksumAudit& audit, Task& task) const {
        SourceFiles files(layout, &audit);
        const auto readOne = [&](Index item, int) {
            task.checkCancelled();
            const auto& [file, record, range] = m_reads[item];
            std::vector<std::byte> buffer(range.size());
            files.read(file, record, range.begin, buffer);
        };
        parallelFor(std::ssize(m_reads), readOne, isDistant(layout) ? distantRequests / 2 : workerCount());
    }

private:
    std::vector<std::tuple<FileId, std::int32_t, Range>> m_reads;
};

} // namespace

std::vector<Range> ChecksumAudit::gapsIn(const Runs& runs, Range range) {
    std::vector<Range> gaps;
    auto next = runs.upper_bound(range.begin);
    if (next != runs.begin())
        range.begin = std::max(range.begin, std::prev(next)->second.end);
    for (; next != runs.end() && next->first < range.end; ++next) {
        gaps.push_back({range.begin, next->first});
        range.begin = next->second.end;
    }
    if (!range.empty())
        gaps.push_back(range);
    return gaps;
}

void ChecksumAudit::insert(Runs& runs, Range range, std::uint32_t crc) const {
    const auto joinNext = [&](Runs::iterator run) {
        const auto next = std::next(run);
        if (next == runs.end() || next->first != run->second.end || next->first % m_cellBytes == 0)
            return;
        run->second = {next->second.end,
                       combineCrc32(run->second.crc, next->second.crc, next->second.end - next->first)};
        runs.erase(next);
    };
    const auto run = runs.emplace(range.begin, Run{range.end, crc}).first;
    joinNext(run);
    if (run != runs.begin())
        joinNext(std::prev(run));
}

void ChecksumAudit::note(FileId file, std::int32_t record, Index offset, std::span<const std::byte> data) {
    std::unique_lock lock(m_mutex);
    Runs& runs = m_records[{file, record}];
    for (const Range gap : gapsIn(runs, {offset, offset + std::ssize(data)})) {
        for (Range run{gap.begin, gap.begin}; run.end < gap.end; run.begin = run.end) {
            run.end += std::min(gap.end - run.begin, m_cellBytes - run.begin % m_cellBytes);
            lock.unlock();
            const std::uint32_t crc = crc32Of(data.subspan(run.begin - offset, run.size()));
            lock.lock();
            // Another thread may have got there first; whatever that leaves out is read at the end.
            if (gapsIn(runs, run) == std::vector{run})
                insert(runs, run, crc);
        }
    }
}

std::vector<ChecksumAudit::Reading> ChecksumAudit::readings(const Layout& layout, Task& task) {
    Leftovers leftovers;
    std::vector<Reading> readings;
    for (const auto& [where, runs] : m_records) {
        const auto [file, record] = where;
        const Index bytes = layout.files[file].records[record].bytes;
        for (auto run = runs.begin(); run != runs.end(); run = runs.lower_bound(readings.back().end)) {
            const Index begin = run->first / m_cellBytes * m_cellBytes;
            const Index end = begin + std::min(m_cellBytes, bytes - begin);
            leftovers.add(file, record, gapsIn(runs, {begin, end}));
            readings.push_back({file, record, begin, end});
        }
    }
    leftovers.read(layout, *this, task);
    for (Reading& reading : readings)
        reading.crc = m_records.at({reading.file, reading.record}).at(reading.begin).crc;
    return readings;
}

void ChecksumAudit::adopt(const Reading& reading) {
    Runs& runs = m_records[{reading.file, reading.record}];
    if (const Range range{reading.begin, reading.end}; gapsIn(runs, range) == std::vector{range})
        insert(runs, range, reading.crc);
}

void ChecksumAudit::finish(const Layout& layout, Task& task) {
    Leftovers leftovers;
    for (const auto& [where, runs] : m_records)
        leftovers.add(where.first, where.second,
                      gapsIn(runs, {0, layout.files[where.first].records[where.second].bytes}));
    leftovers.read(layout, *this, task);
    for (const auto& [where, runs] : m_records) {
        const auto [file, record] = where;
        const Record& stored = layout.files[file].records[record];
        std::uint32_t crc = 0;
        for (const auto& [begin, run] : runs)
            crc = combineCrc32(crc, run.crc, run.end - begin);
        if (runs.empty() || crc == stored.crc)
            continue;
        std::vector<std::string> suspects;
        for (const LocatedPiece& located : PiecesByFile(layout).in(file))
            if (located.piece.address.record == record)
                suspects.push_back(fmt::format("{} ({})", located.tensor->name, located.content->role));
        fail("{} is damaged: bytes {} to {} do not match their CRC. They hold {}. `shardscope repair` rebuilds what it "
             "can",
             layout.files[file].name, stored.offset, stored.offset + stored.bytes, joinFirst(suspects));
    }
}

} // namespace shardscope
