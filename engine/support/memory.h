#pragma once

#include "engine/support/arithmetic.h"

#include <optional>

namespace shardscope {

struct MemoryUse {
    Index resident = 0;
    /// This is the most that the process has held since it started.
    Index peak = 0;
};
MemoryUse memoryUse();

/// Refuses work that needs more than `limit`, or without one more than the machine or the Slurm job has.
void requireMemory(Index needed, std::optional<Index> limit, std::string_view advice = {});

} // namespace shardscope
