#pragma once

// Several processes, on any machines that share the folders, write one plan. Each writes an equal run of the output's
// bytes. The CRCs of files and records that were cut between them are joined last.

#include "engine/conversion/execute.h"

namespace shardscope {

/// Plans with the same source files and the same target have the same fingerprint, also on different machines.
std::uint32_t fingerprintOf(const Plan& plan);

/// Returns what process `index` of `count` writes, which may be nothing.
std::vector<FileSpan> spansOfRank(const Plan& plan, int index, int count);

/// Creates the files that several processes write. Call it before any of them starts.
void createSharedFiles(const Plan& plan, int count, const Location& output);

/// Checks the source, and completes the files that were cut. It needs the results of all processes, in order.
void joinResults(const Plan& plan, const std::vector<WriteResult>& results, const Location& output, bool sync,
                 Task& task);

} // namespace shardscope
