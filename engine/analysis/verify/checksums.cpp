#include "engine/analysis/values/sweep.h"
#include "engine/analysis/verify/verify.h"
#include "engine/containers/crc32.h"
#include "engine/layout/layout_index.h"
#include "engine/layout/overlap.h"
#include "engine/layout/tensor_reader.h"

#include <unordered_set>

namespace shardscope {
namespace {

constexpr Index chunkBytes = 512 << 10;
/// This much stays in the first-level cache between the CRC and the screen.
constexpr std::size_t blockBytes = 16 << 10;
/// Locating a bit takes some milliseconds, and a file with more damage than this did not suffer from single bits.
constexpr std::size_t mostBitsLocated = 64;

struct RecordCheck {
    FileId file = 0;
    std::int32_t record = 0;
    std::uint32_t crc = 0;
    std::string error;
};

/// Returns the flat element of the logical tensor that a contiguous piece keeps at `byte` of its record.
std::optional<Index> elementAt(const LocatedPiece& located, Index byte) {
    const Piece& piece = located.piece;
    const Index local = piece.range.begin + byte * 8 / bitsOf(located.content->dtype) - piece.address.element;
    if (!located.part->placement.strides().empty() || local < piece.range.begin || local >= piece.range.end)
        return std::nullopt;
    const std::vector<Block> blocks = blocksIn(*located.part->slice, {local, local + 1});
    if (blocks.empty())
        return std::nullopt;
    return dot(blocks.front().box.offset, contiguousStrides(located.tensor->shape));
}

void blameBit(Finding& finding, const Record& record, Index bit, std::span<const LocatedPiece> pieces) {
    finding.message +=
        fmt::format("; if a single bit flipped, it is bit {} of byte {}", bit % 8, record.offset + bit / 8);
    for (const LocatedPiece& located : pieces) {
        if (const std::optional<Index> element = elementAt(located, bit / 8)) {
            finding.message +=
                fmt::format(", in {}{}", located.tensor->name, formatShape(unflatten(*element, located.tensor->shape)));
            const auto listed = std::ranges::find(finding.tensors, located.tensor->name);
            std::rotate(finding.tensors.begin(), listed, listed + 1);
            finding.role = located.content->role;
            finding.elementBegin = element;
            finding.elementEnd = *element + 1;
            return;
        }
    }
}

/// `pieces` are the pieces that lie in the record.
Finding findingOf(const File& file, const RecordCheck& check, std::span<const LocatedPiece> pieces, bool locateBit) {
    const Record& record = file.records[check.record];
    Finding finding{.code = check.error.empty() ? "checksum_mismatch" : "unreadable_data",
                    .message = check.error,
                    .advice =
                        "Copy the file again, or use an earlier checkpoint. PyTorch would load it without complaint.",
                    .file = file.name,
                    .rank = file.rank};
    std::unordered_set<const Tensor*> listed;
    for (const LocatedPiece& located : pieces) {
        if (listed.insert(located.tensor).second)
            finding.tensors.push_back(located.tensor->name);
        finding.role = located.content->role;
    }
    if (!pieces.empty() && !file.isBorrowed)
        finding.fix = {entryOf({.edit = EditKind::RebuildShards, .records = {recordNameOf(file.name, record.offset)}})};
    if (!check.error.empty()) {
        finding.advice = "Check the disk, and copy the file again or use an earlier checkpoint.";
        return finding;
    }
    finding.message = fmt::format("{}: bytes {} to {} have the CRC {:08x} where {:08x} is recorded", file.name,
                                  record.offset, record.offset + record.bytes, check.crc, *record.crc);
    if (const std::optional<Index> bit = locateBit ? flippedBit(*record.crc, check.crc, record.bytes) : std::nullopt)
        blameBit(finding, record, *bit, pieces);
    return finding;
}

std::vector<Finding> findingsOf(const Layout& layout, const std::vector<RecordCheck>& failed) {
    std::vector<Finding> findings;
    if (failed.empty())
        return findings;
    const PiecesByFile index(layout);
    std::vector<LocatedPiece> pieces;
    for (std::size_t i = 0; i < failed.size(); ++i) {
        const RecordCheck& check = failed[i];
        if (i == 0 || failed[i - 1].file != check.file)
            pieces = index.in(check.file);
        const auto inRecord = std::ranges::equal_range(
            pieces, check.record, {}, [](const LocatedPiece& located) { return located.piece.address.record; });
        findings.push_back(
            findingOf(layout.files[check.file], check, {inRecord.begin(), inRecord.end()}, i < mostBitsLocated));
    }
    return findings;
}

} // namespace

std::optional<Index> flippedBit(std::uint32_t expected, std::uint32_t found, Index bytes) {
    // The CRCs differ by x^n modulo the polynomial, for the n-th bit from the end. Baby steps and giant steps find n.
    constexpr Index period = 0xFFFFFFFF;
    constexpr std::uint32_t polynomial = 0xEDB88320;
    constexpr Index giantStep = 1 << 16;
    if (bytes > period / 8)
        return std::nullopt;
    std::unordered_map<std::uint32_t, Index> babySteps(giantStep);
    std::uint32_t power = expected ^ found;
    for (Index step = 0; step < giantStep; ++step, power = (power >> 1) ^ (power % 2 != 0 ? polynomial : 0))
        babySteps.emplace(power, step);
    power = 1;
    for (Index steps = giantStep; steps - giantStep < bytes * 8; steps += giantStep) {
        power = combineCrc32(power, 0, giantStep / 8);
        if (const auto match = babySteps.find(power); match != babySteps.end() && steps - match->second <= bytes * 8)
            return bytes * 8 - (steps - match->second);
    }
    return std::nullopt;
}

ChecksumReport checkChecksums(const Layout& layout, NonFiniteScreen& screen, Task& task) {
    ChecksumReport report;
    std::vector<RecordCheck> checks;
    std::vector<SweepRange> stretches;
    for (FileId id = 0; id < std::ssize(layout.files); ++id) {
        const File& file = layout.files[id];
        if (file.status == FileStatus::Missing || file.status == FileStatus::Stray)
            continue;
        const Index before = report.bytesWithoutChecksum;
        for (std::int32_t record = 0; record < std::ssize(file.records); ++record) {
            const Record& stored = file.records[record];
            stretches.push_back({checks.size(), {0, stored.bytes}});
            checks.push_back({id, record});
            report.bytesRead = checkedAdd(report.bytesRead, stored.bytes);
            report.checked += stored.crc ? 1 : 0;
            report.bytesWithoutChecksum += stored.crc ? 0 : stored.bytes;
        }
        report.filesWithoutChecksum += report.bytesWithoutChecksum > before ? 1 : 0;
    }

    task.begin("Checking CRCs", report.bytesRead);
    SourceFiles files(layout);
    auto buffers = perWorker<std::vector<std::byte>>(std::size_t{chunkBytes});
    const auto checkChunk = [&](const SweepRange& chunk, int worker) -> Fold {
        RecordCheck& check = checks[chunk.item];
        const std::span bytes = std::span(buffers[worker]).first(chunk.range.size());
        task.advance(chunk.range.size());
        try {
            files.read(check.file, check.record, chunk.range.begin, bytes);
        } catch (const Error& error) {
            return [&check, message = std::string(error.what())] { check.error = message; };
        }
        std::uint32_t crc = 0;
        const bool hasCrc = layout.files[check.file].records[check.record].crc.has_value();
        for (std::size_t at = 0; at < bytes.size(); at += blockBytes) {
            const std::span block = bytes.subspan(at, std::min(blockBytes, bytes.size() - at));
            crc = hasCrc ? crc32Of(block, crc) : 0;
            screen.look(check.file, check.record, block);
        }
        return [&check, crc, range = chunk.range] {
            check.crc = range.begin == 0 ? crc : combineCrc32(check.crc, crc, range.size());
        };
    };
    const auto rehearse = [&](const SweepRange& chunk, Scout& scout) {
        scout.read(checks[chunk.item].file, checks[chunk.item].record, chunk.range);
    };
    sweep(stretches, {{files, rehearse}}, checkChunk, chunkBytes);
    files.checkUnchanged();
    std::erase_if(checks, [&](const RecordCheck& check) {
        return check.error.empty() &&
               layout.files[check.file].records[check.record].crc.value_or(check.crc) == check.crc;
    });
    report.findings = findingsOf(layout, checks);
    return report;
}

} // namespace shardscope
