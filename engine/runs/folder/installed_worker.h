#pragma once

#include "engine/support/file.h"
#include "engine/support/process.h"

namespace shardscope {

/// Once installed, `shardscope-worker` only finds libtorch, and then starts this program. A build folder has none.
inline fs::path workerBehind(const fs::path& starter) {
    return fs::weakly_canonical(starter).parent_path().parent_path() / "libexec/shardscope/shardscope-worker";
}

/// Returns the Python environment that `./dev` makes.
inline fs::path cachedEnvironment() {
    if (const std::string own = environmentValue("SHARDSCOPE_CACHE"); !own.empty())
        return fs::path(own) / "venv";
    const std::string caches = environmentValue("XDG_CACHE_HOME");
    return (caches.empty() ? fs::path(environmentValue("HOME")) / ".cache" : fs::path(caches)) / "shardscope/venv";
}

} // namespace shardscope
