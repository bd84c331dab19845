#pragma once

// This renames a local output into the place of an older one, among files and steps that are not ours to touch.

#include "engine/storage/store.h"

namespace shardscope {

/// Moves `work`/output to the destination, and what it replaces into `work`. The caller keeps other writers away.
void replaceWithOutput(const fs::path& work, const fs::path& destination, const ReplacementRule& rule, bool sync);

/// After replaceWithOutput() was cut short, this completes it if any of the output is in place, and otherwise undoes
/// it. It overwrites nothing, and may be cut short itself.
void settleReplacement(const fs::path& work, const fs::path& destination);

/// An empty folder is no obstacle, because people make one first.
bool isOccupied(const fs::path& path);

} // namespace shardscope
