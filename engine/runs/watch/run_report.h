#pragma once

// A process keeps the histories of the last few runs that it was asked about, so that it reads each event once.

#include "engine/messages/runs.h"
#include "engine/support/task.h"

namespace shardscope {

/// The folder is one of our runs, or another trainer's.
RunReport reportOnRun(const fs::path& folder, const StepWindow& window, Task& task);
CompressionReport reportOnCompression(const CompressionRequest& request, Task& task);

} // namespace shardscope
