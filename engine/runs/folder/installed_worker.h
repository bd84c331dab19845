#pragma once

#include "engine/support/file.h"

namespace shardscope {

/// Once installed, `shardscope-worker` only finds libtorch, and then starts this program. A build folder has none.
inline fs::path workerBehind(const fs::path& starter) {
    return fs::weakly_canonical(starter).parent_path().parent_path() / "libexec/shardscope/shardscope-worker";
}

} // namespace shardscope
