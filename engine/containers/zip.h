#pragma once

// The part of zip and zip64 that torch.save uses. We place and stream the entries' bytes ourselves.

#include "engine/containers/byte_source.h"

#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace shardscope::zip {

struct Entry {
    std::string name;
    bool compressed = false;
    std::uint32_t crc = 0;
    Index bytes = 0;
    /// Of the local header, from the start of the archive.
    Index headerOffset = 0;
};

bool startsArchive(std::string_view firstBytes);
std::vector<Entry> readDirectory(const ByteSource& archive);

struct EntryStart {
    Index dataOffset = 0;
    /// The entry's bytes, if they are so few that they came with the header.
    std::optional<std::string> content;
};
/// Reads the local headers of the entries that hold bytes, which alone tell where the data starts. Headers that lie
/// close together share one read.
std::vector<EntryStart> locate(const ByteSource& archive, std::span<const Entry> entries);

/// Where the CRC stands in a local header.
inline constexpr Index localCrcOffset = 14;

/// Padded so that the data which follows is aligned to 64 bytes, in a file where the archive starts at `base`.
std::string localHeader(const Entry& entry, Index base);

struct Directory {
    /// With the end records.
    std::string bytes;
    /// Where each entry's CRC stands in them.
    std::vector<Index> crcOffsets;
};
Directory centralDirectory(const std::vector<Entry>& entries, Index offset);

} // namespace shardscope::zip
