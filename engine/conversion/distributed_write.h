#pragma once

// Several processes, on any machines that share the folders, write one plan. Each writes an equal run of the output's
// bytes. The CRCs of files and records that were cut between them are joined last.

#include "engine/conversion/execute.h"
#include "engine/storage/shared_store.h"

namespace shardscope {

/// Plans with the same source files and the same target have the same fingerprint, also on different machines.
std::uint32_t fingerprintOf(const Plan& plan);

/// Returns what process `index` of `count` writes, which may be nothing.
std::vector<FileSpan> spansOfRank(const Plan& plan, const SharedStore& store, int index, int count);

/// Lists the plan's files in `output`, and says which of them several of `count` processes write.
std::vector<SharedFile> sharedFilesOf(const Plan& plan, const SharedStore& store, int count, const Location& output);

/// Checks the source, and completes the files that were cut. It needs the results of all processes, in order.
void joinResults(const Plan& plan, const std::vector<WriteResult>& results, const Location& output, bool sync,
                 Task& task);

} // namespace shardscope
