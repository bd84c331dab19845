#pragma once

#include "engine/formats/common/format.h"

namespace shardscope {

/// Reads headers only. `path` is a save folder, a tag folder, a Trainer or Lightning folder, or one file. A damaged
/// checkpoint opens, with findings that name the unreadable tensors; what is no checkpoint is refused.
Layout openCheckpoint(const Location& path, const OpenOptions& options, Task& task);
Layout openCheckpoint(const Location& path);

/// Lists the checkpoints in a save, run or Trainer folder, by file names alone and in natural order. Each can be
/// opened. A path that is one checkpoint gives itself; one that holds none gives an empty list.
std::vector<fs::path> listCheckpoints(const fs::path& folder);

/// Throws Error::Kind::Finding, naming the damage, unless the layout is whole.
void requireWhole(const Layout& layout);

} // namespace shardscope
