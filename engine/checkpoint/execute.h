#pragma once

#include "engine/checkpoint/plan.h"
#include "engine/support/task.h"

namespace shardscope {

struct ExecuteOptions {
    /// For buffers, in bytes.
    Index memory = Index{256} << 20;
    bool sync = true;
    /// Replace an existing destination, once the new one is whole.
    bool force = false;
};

/// The buffer memory that a plan will use under these options.
Index bufferBytes(const ExecuteOptions& options);

/// Writes beside `destination`, checks the source's CRCs and that it did not change, syncs, and renames last.
void execute(const Plan& plan, const fs::path& destination, const ExecuteOptions& options, Task& task);

/// Writes some of the target's files under `folder` and publishes nothing: for ranks that each write their own.
void writeFiles(const Plan& plan, const std::vector<FileId>& files, const fs::path& folder,
                const ExecuteOptions& options, Task& task);

} // namespace shardscope
