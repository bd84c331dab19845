#pragma once

// Putting an output in the place of an older one, among files and steps that are not ours to touch.

#include "engine/support/file.h"

#include <optional>
#include <vector>

namespace shardscope {

/// Paths are relative to the destination, and an empty one is the destination itself.
struct Replacement {
    /// The old entries that go, and then the new ones that come, in order.
    std::vector<fs::path> withdrawn;
    std::vector<fs::path> installed;
    /// What goes without a successor of its name.
    std::vector<fs::path> stale;
    /// Nothing of the old destination stays.
    bool total = true;
};

/// For a folder that exists. `files` are the output's, relative to it, and `step` is its step.
Replacement planReplacement(const fs::path& destination, const std::vector<fs::path>& files, std::optional<Index> step);

/// Moves `work`/output to the destination, and what it replaces into `work`. The caller keeps other writers away.
void replaceWithOutput(const fs::path& work, const fs::path& destination, bool sync);

/// After replaceWithOutput() was cut short: completes it if any of the output is in place, and otherwise undoes it.
/// It overwrites nothing, and may be cut short itself.
void settleReplacement(const fs::path& work, const fs::path& destination);

/// An empty folder is no obstacle: people make one first.
bool isOccupied(const fs::path& path);

} // namespace shardscope
