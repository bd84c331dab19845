#pragma once

// A foreign file comes from another run or rank at the same step, so its headers fit. Finding it takes reads that
// opening cannot afford, so whatever uses a checkpoint's values asks here first.

#include "engine/layout/layout.h"
#include "engine/support/task.h"

namespace shardscope::deepspeed {

struct ForeignFiles {
    /// These errors have the code "foreign_shard".
    std::vector<Finding> findings;
    /// This says what the checkpoint holds no evidence of. It is usually empty.
    std::string unexamined;
};

/// Finds nothing in a format other than DeepSpeed's two.
ForeignFiles findForeignFiles(const Layout& layout, Task& task);

/// Throws Error::Kind::Finding, naming the files, if there are any.
void requireOneSave(const Layout& layout, const std::vector<Finding>& foreign);
void requireOneSave(const Layout& layout);

/// Finds the 16-bit model that a run gathered beside its ZeRO-3 shards, if there is one.
std::optional<Location> gatheredModelOf(const Layout& layout);

} // namespace shardscope::deepspeed
