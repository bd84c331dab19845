#pragma once

// This decides which checkpoint a path means.

#include "engine/formats/common/format.h"

namespace shardscope {

struct Located {
    Listing listing;
    const Format* format = nullptr;
    /// A trainer saved this folder around the checkpoint. It may be the checkpoint's own.
    std::optional<Listing> around;
    std::optional<TrainerKind> trainer;
    /// The path did not name it: a `latest` file or the order of names chose it.
    bool wasChosen = false;
    std::vector<Finding> notes;
};

/// Makes the path absolute and resolves links. Refuses a missing path, or a conversion's unfinished output.
Location resolvedSource(const Location& path);

/// Goes by file names, except that our own runs are opened to find their newest whole checkpoint.
Located locate(const Location& path, Task& task);

/// Does what listCheckpoints() does, in any store.
std::vector<Location> checkpointsIn(const Location& folder);

/// Says so if a checkpoint with a later number lies beside the one that was read.
std::optional<Finding> findNewerCheckpoint(const Located& located);

} // namespace shardscope
