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

/// Counts memory and swap, or less where a container or a Slurm job sets a limit.
Index memoryOfMachine();

/// Refuses work that needs more than `limit`, or without one more than the machine or the Slurm job has. The message
/// names a limit that would do, with `spare` for what the work needs later.
void requireMemory(Index needed, std::optional<Index> limit, Index spare = 0, std::string_view advice = {});

} // namespace shardscope
