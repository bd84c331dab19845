#pragma once

#include "engine/messages/health.h"
#include "engine/support/file.h"
#include "engine/support/task.h"

namespace shardscope {

/// Lists the runs in a folder and up to three folders below, by file names. A folder that is one run, or none, has
/// none.
std::vector<fs::path> runsIn(const fs::path& folder);

/// Reads only the ends of the runs' files. A run that cannot be read gets a row that says why.
RunsReply listRuns(const fs::path& folder, Task& task);

} // namespace shardscope
