#pragma once

// This covers the part of zip and zip64 that torch.save uses. We place and stream the entries' bytes ourselves.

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
    /// The local header lies this far from the start of the archive.
    Index headerOffset = 0;
};

bool startsArchive(std::string_view firstBytes);
std::vector<Entry> readDirectory(const ByteSource& archive);

struct EntryStart {
    Index dataOffset = 0;
    /// The content is set if the entry is so small that it was read with the header.
    std::optional<std::string> content;
};
/// Reads the local headers of the entries that hold bytes, which alone tell where the data starts. Headers that lie
/// close together share one read.
std::vector<EntryStart> locate(const ByteSource& archive, std::span<const Entry> entries);

inline constexpr Index localCrcOffset = 14;

/// Pads the header so that its data is aligned to 64 bytes, in a file where the archive starts at `base`.
std::string localHeader(const Entry& entry, Index base);

struct Directory {
    /// The bytes include the end records.
    std::string bytes;
    /// Each entry's CRC stands at one of these offsets in `bytes`.
    std::vector<Index> crcOffsets;
};
Directory centralDirectory(const std::vector<Entry>& entries, Index offset);

} // namespace shardscope::zip
