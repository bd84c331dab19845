#include "engine/containers/zip.h"

#include "engine/support/text.h"

namespace shardscope::zip {
namespace {

using U16 = std::uint16_t;
using U32 = std::uint32_t;

constexpr std::string_view localSignature = "PK\x03\x04";
constexpr std::string_view centralSignature = "PK\x01\x02";
constexpr std::string_view endSignature = "PK\x05\x06";
constexpr std::string_view end64Signature = "PK\x06\x06";
constexpr std::string_view locatorSignature = "PK\x06\x07";
constexpr Index localBytes = 30;
constexpr Index centralBytes = 46;
constexpr Index endBytes = 22;
constexpr Index locatorBytes = 20;
constexpr Index tinyEntryBytes = 16;
constexpr Index overflowed = 0xFFFFFFFF;
constexpr U16 zip64Field = 1;
constexpr U16 utf8Names = 0x0800;
constexpr Index maxDirectoryBytes = Index{1} << 30;

struct Extent {
    Index entries;
    Index bytes;
    Index offset;
};

Extent findDirectory(const ByteSource& archive) {
    // The end record is last unless the archive has a comment, which torch.save never writes.
    for (const Index window : {endBytes + locatorBytes, endBytes + locatorBytes + 0xFFFF}) {
        const Index start = std::max<Index>(archive.size() - window, 0);
        const std::string tail = archive.readUpTo(start, window);
        const auto end = static_cast<Index>(tail.rfind(endSignature, std::max<Index>(std::ssize(tail) - endBytes, 0)));
        if (end < 0 || end + endBytes > std::ssize(tail) ||
            end + endBytes + loadLittle<U16>(tail, end + 20) != std::ssize(tail))
            continue;
        const std::string locator = archive.readUpTo(std::max<Index>(start + end - locatorBytes, 0), locatorBytes);
        if (!locator.starts_with(locatorSignature))
            return {loadLittle<U16>(tail, end + 10), loadLittle<U32>(tail, end + 12), loadLittle<U32>(tail, end + 16)};
        const std::string end64 = archive.read(loadLittle<Index>(locator, 8), 56);
        if (!end64.starts_with(end64Signature))
            refuse("its zip64 end record is damaged");
        return {loadLittle<Index>(end64, 32), loadLittle<Index>(end64, 40), loadLittle<Index>(end64, 48)};
    }
    refuse("it is cut short: the zip directory is not at the end of its {} bytes", formatCount(archive.size()));
}

/// Replaces the fields that overflowed 32 bits, which the extra field lists in this order.
void readZip64(std::string_view extra, std::initializer_list<Index*> fields) {
    for (Index at = 0; at + 4 <= std::ssize(extra); at += 4 + loadLittle<U16>(extra, at + 2)) {
        if (loadLittle<U16>(extra, at) != zip64Field)
            continue;
        Index next = at + 4;
        for (Index* field : fields)
            if (*field == overflowed)
                *field = loadLittle<Index>(extra, std::exchange(next, next + 8));
        return;
    }
}

/// Reaches past the local header, and past a tiny entry's bytes unless the header is unusually long.
Index headerEndOf(const Entry& entry) {
    constexpr Index usualExtraBytes = 128;
    return entry.headerOffset + localBytes + std::ssize(entry.name) + usualExtraBytes + tinyEntryBytes;
}

EntryStart startOf(const Entry& entry, std::string_view header, Index archiveBytes) {
    if (!header.starts_with(localSignature) || std::ssize(header) < localBytes ||
        header.compare(localBytes, loadLittle<U16>(header, 26), entry.name) != 0)
        refuse("the zip header of {} is damaged", entry.name);
    const Index headerBytes = localBytes + loadLittle<U16>(header, 26) + loadLittle<U16>(header, 28);
    EntryStart start{entry.headerOffset + headerBytes};
    if (entry.bytes > archiveBytes - start.dataOffset)
        refuse("it is cut short: {} needs {} bytes from byte {}", entry.name, entry.bytes, start.dataOffset);
    if (entry.bytes <= tinyEntryBytes && headerBytes + entry.bytes <= std::ssize(header))
        start.content = header.substr(headerBytes, entry.bytes);
    return start;
}

std::string extraField(U16 id, std::string_view content) {
    std::string field;
    appendLittle<U16>(field, id);
    appendLittle<U16>(field, static_cast<U16>(content.size()));
    return field.append(content);
}

std::string zip64Extra(const Entry& entry, bool withOffset) {
    std::string values;
    for (int copy = 0; copy < 2 && entry.bytes >= overflowed; ++copy)
        appendLittle<Index>(values, entry.bytes);
    if (withOffset && entry.headerOffset >= overflowed)
        appendLittle<Index>(values, entry.headerOffset);
    return values.empty() ? values : extraField(zip64Field, values);
}

U32 narrow(Index value) {
    return static_cast<U32>(std::min(value, overflowed));
}

/// Appends the fields from "version needed" to "extra length", which both kinds of header have.
void appendCommonFields(std::string& header, const Entry& entry, std::size_t extraBytes) {
    constexpr U16 firstOfJanuary1980 = 0x21;
    for (const U16 field : {U16{45}, utf8Names, U16{0}, U16{0}, firstOfJanuary1980})
        appendLittle<U16>(header, field);
    for (const U32 field : {entry.crc, narrow(entry.bytes), narrow(entry.bytes)})
        appendLittle<U32>(header, field);
    appendLittle<U16>(header, static_cast<U16>(entry.name.size()));
    appendLittle<U16>(header, static_cast<U16>(extraBytes));
}

void appendEndRecords(std::string& bytes, const Extent& directory) {
    bytes += end64Signature;
    appendLittle<Index>(bytes, 44);
    appendLittle<U16>(bytes, 45);
    appendLittle<U16>(bytes, 45);
    for (const Index field : {Index{0}, directory.entries, directory.entries, directory.bytes, directory.offset})
        appendLittle<Index>(bytes, field);
    bytes += locatorSignature;
    appendLittle<U32>(bytes, 0);
    appendLittle<Index>(bytes, directory.offset + directory.bytes);
    appendLittle<U32>(bytes, 1);
    bytes += endSignature;
    appendLittle<U32>(bytes, 0);
    for (int copy = 0; copy < 2; ++copy)
        appendLittle<U16>(bytes, static_cast<U16>(std::min<Index>(directory.entries, 0xFFFF)));
    appendLittle<U32>(bytes, narrow(directory.bytes));
    appendLittle<U32>(bytes, narrow(directory.offset));
    appendLittle<U16>(bytes, 0);
}

} // namespace

bool startsArchive(std::string_view firstBytes) {
    return firstBytes.starts_with(localSignature);
}

std::vector<Entry> readDirectory(const ByteSource& archive) {
    const Extent extent = findDirectory(archive);
    if (extent.bytes > maxDirectoryBytes)
        refuse("its zip directory has {}, over the limit of {}", formatBytes(extent.bytes),
               formatBytes(maxDirectoryBytes));
    const std::string directory = archive.read(extent.offset, extent.bytes);
    std::vector<Entry> entries;
    for (std::string_view rest = directory; std::ssize(entries) < extent.entries;) {
        if (!rest.starts_with(centralSignature))
            refuse("its zip directory is damaged at entry {}", entries.size());
        const Index nameBytes = loadLittle<U16>(rest, 28);
        const Index extraBytes = loadLittle<U16>(rest, 30);
        const Index total = centralBytes + nameBytes + extraBytes + loadLittle<U16>(rest, 32);
        if (total > std::ssize(rest))
            refuse("its zip directory is damaged at entry {}", entries.size());
        Entry entry{std::string(rest.substr(centralBytes, nameBytes)), loadLittle<U16>(rest, 10) != 0,
                    loadLittle<U32>(rest, 16), loadLittle<U32>(rest, 24), loadLittle<U32>(rest, 42)};
        Index storedBytes = loadLittle<U32>(rest, 20);
        readZip64(rest.substr(centralBytes + nameBytes, extraBytes), {&entry.bytes, &storedBytes, &entry.headerOffset});
        if (entry.bytes < 0 || entry.headerOffset < 0 || entry.headerOffset > extent.offset ||
            (!entry.compressed && storedBytes != entry.bytes))
            refuse("its zip entry {} has an impossible size or place", entry.name);
        entries.push_back(std::move(entry));
        rest.remove_prefix(total);
    }
    return entries;
}

std::vector<EntryStart> locate(const ByteSource& archive, std::span<const Entry> entries) {
    constexpr Index largestGap = 4 << 10;
    constexpr Index largestRead = 1 << 20;
    constexpr std::size_t readsAtOnce = 512;
    std::vector<ByteRange> reads;
    // Each read covers the entries before this one.
    std::vector<std::size_t> ends;
    for (std::size_t next = 0; next < entries.size(); ends.push_back(next)) {
        const Index begin = entries[next].headerOffset;
        Index end = headerEndOf(entries[next]);
        for (++next; next < entries.size() && end - begin < largestRead; ++next) {
            if (entries[next].headerOffset < begin || entries[next].headerOffset > end + largestGap)
                break;
            end = std::max(end, headerEndOf(entries[next]));
        }
        reads.push_back({begin, end - begin});
    }
    std::vector<EntryStart> starts;
    starts.reserve(entries.size());
    for (std::size_t read = 0; read < reads.size(); ++read) {
        if (read % readsAtOnce == 0)
            archive.willRead({reads.data() + read, reads.data() + std::min(read + readsAtOnce, reads.size())});
        const Index begin = reads[read].offset;
        const std::string bytes = archive.readUpTo(begin, reads[read].bytes);
        while (starts.size() < ends[read]) {
            const Entry& entry = entries[starts.size()];
            const std::string_view header =
                std::string_view(bytes).substr(entry.headerOffset - begin, headerEndOf(entry) - entry.headerOffset);
            starts.push_back(entry.bytes > 0 ? startOf(entry, header, archive.size()) : EntryStart());
        }
    }
    return starts;
}

std::string localHeader(const Entry& entry, Index base) {
    constexpr U16 paddingField = 'F' | 'B' << 8;
    std::string extra = zip64Extra(entry, false);
    const Index unpadded = base + entry.headerOffset + localBytes + std::ssize(entry.name) + std::ssize(extra) + 4;
    extra += extraField(paddingField, std::string(roundUp(unpadded, 64) - unpadded, 'Z'));
    std::string header(localSignature);
    appendCommonFields(header, entry, extra.size());
    return header + entry.name + extra;
}

Directory centralDirectory(const std::vector<Entry>& entries, Index offset) {
    Directory directory;
    std::string& bytes = directory.bytes;
    for (const Entry& entry : entries) {
        const std::string extra = zip64Extra(entry, true);
        directory.crcOffsets.push_back(std::ssize(bytes) + 16);
        bytes += centralSignature;
        appendLittle<U16>(bytes, 45);
        appendCommonFields(bytes, entry, extra.size());
        bytes.append(10, '\0'); // comment, disk and attributes
        appendLittle<U32>(bytes, narrow(entry.headerOffset));
        bytes += entry.name + extra;
    }
    appendEndRecords(bytes, {std::ssize(entries), std::ssize(bytes), offset});
    return directory;
}

} // namespace shardscope::zip
