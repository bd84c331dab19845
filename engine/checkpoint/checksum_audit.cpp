#include "engine/checkpoint/checksum_audit.h"

#include "engine/checkpoint/containers/crc32.h"
#include "engine/checkpoint/layout_index.h"
#include "engine/checkpoint/tensor_reader.h"
#include "engine/support/text.h"

namespace shardscope {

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

void ChecksumAudit::insert(Runs& runs, Range range, std::uint32_t crc) {
    const auto joinNext = [&runs](Runs::iterator run) {
        const auto next = std::next(run);
        if (next == runs.end() || next->first != run->second.end)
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
        lock.unlock();
        const std::uint32_t crc = crc32Of(data.subspan(gap.begin - offset, gap.size()));
        lock.lock();
        // Another thread may have got there first; finish() reads whatever that leaves out.
        if (gapsIn(runs, gap) == std::vector{gap})
            insert(runs, gap, crc);
    }
}

void ChecksumAudit::finish(const Layout& layout, Task& task) {
    constexpr Index step = 1 << 20;
    SourceFiles files(layout, this);
    std::vector<std::byte> buffer;
    for (const auto& [where, runs] : m_records) {
        const auto [file, record] = where;
        const Record& stored = layout.files[file].records[record];
        for (const Range gap : gapsIn(runs, {0, stored.bytes})) {
            for (Index at = gap.begin; at < gap.end; at += step) {
                task.checkCancelled();
                buffer.resize(std::min(step, gap.end - at));
                files.read(file, record, at, buffer);
            }
        }
        if (runs.empty() || runs.begin()->second.crc == stored.crc)
            continue;
        std::vector<std::string> suspects;
        for (const LocatedPiece& located : PiecesByFile(layout).in(file))
            if (located.piece.address.record == record)
                suspects.push_back(fmt::format("{} ({})", located.tensor->name, located.content->role));
        fail("{} is damaged: bytes {} to {} do not match their CRC. They hold {}", layout.files[file].name,
             stored.offset, stored.offset + stored.bytes, joinFirst(suspects));
    }
}

} // namespace shardscope
