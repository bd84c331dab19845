#pragma once

#include "engine/analysis/verify/non_finite.h"

namespace shardscope {

struct ChecksumReport {
    std::vector<Finding> findings;
    Index bytesRead = 0;
    Index checked = 0;
    /// These bytes were read, but have no CRC to compare with.
    Index bytesWithoutChecksum = 0;
    Index filesWithoutChecksum = 0;
};

/// Reads every record of every file that opened, compares it with its CRC, and shows it to the screen.
ChecksumReport checkChecksums(const Layout& layout, NonFiniteScreen& screen, Task& task);

/// Finds the bit, counted from the lowest of a record's first byte, whose flipping turns one CRC into the other.
/// Returns nothing if there is none, or if the record is so long (512 MiB) that several bits would.
std::optional<Index> flippedBit(std::uint32_t expected, std::uint32_t found, Index bytes);

} // namespace shardscope
