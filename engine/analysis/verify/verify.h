#pragma once

#include "engine/analysis/verify/non_finite.h"
#include "engine/layout/layout.h"
#include "engine/messages/analysis.h"
#include "engine/support/task.h"

namespace shardscope {

/// Fills in everything but the verdict on resuming.
VerifyReply verifyCheckpoint(const Layout& layout, bool deep, Task& task);

/// Judges whether the run that the request describes can resume, if it describes one.
std::optional<ResumeVerdict> judgeResumption(const std::shared_ptr<const Layout>& layout, bool whole,
                                             const VerifyRequest& request);

bool holdsOptimizer(const Layout& layout);

/// Newest means the highest step: neither file times, which copying changes, nor the `latest` file are trusted.
LatestReply findLatest(const LatestRequest& request, Task& task);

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
