#pragma once

#include "engine/layout/layout.h"
#include "engine/support/task.h"

namespace shardscope {

struct OpenOptions {
    /// More folders of the same checkpoint, as on node-local disks.
    std::vector<fs::path> otherFolders;
    /// Split rules, as JSON text.
    std::string rules;
    /// The parameter names of each optimizer group in order, as JSON text, where the checkpoint does not prove them.
    std::string names;
};

/// Reads headers only. `path` is a save folder, a tag folder, a Trainer or Lightning folder, or one file.
/// A damaged checkpoint opens, with findings that name the lost tensors; what is no checkpoint is refused.
Layout openCheckpoint(const fs::path& path, const OpenOptions& options, Task& task);
Layout openCheckpoint(const fs::path& path);

/// The checkpoints in a save, run or Trainer folder, by file names alone and in natural order. Each can be opened.
/// A path that is one checkpoint gives itself; one that holds none gives an empty list.
std::vector<fs::path> listCheckpoints(const fs::path& folder);

/// Throws Error::Kind::Finding, naming the damage, unless the layout is whole.
void requireWhole(const Layout& layout);

} // namespace shardscope
