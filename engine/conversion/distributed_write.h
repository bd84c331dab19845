#pragma once

// One plan, written by several processes on any machines that share its folders. Each writes an equal run of the
// output's bytes. What only all of them know together, the CRCs of files and records that were cut, is joined last.

#include "engine/conversion/execute.h"

namespace shardscope {

/// Equal for plans of the same source files and the same target, also on different machines.
std::uint32_t fingerprintOf(const Plan& plan);

/// What process `index` of `count` writes. It may be nothing.
std::vector<FileSpan> spansOfRank(const Plan& plan, int index, int count);

/// Before any process starts: creates the files that several of them write.
void createSharedFiles(const Plan& plan, int count, const Location& output);

/// Once all have succeeded, with their receipts in order: checks the source, and completes the files that were cut.
void joinReceipts(const Plan& plan, const std::vector<Receipt>& receipts, const Location& output, bool sync,
                  Task& task);

} // namespace shardscope
