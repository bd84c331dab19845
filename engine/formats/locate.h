#pragma once

// This decides which checkpoint a path means.

#include "engine/formats/trainers/saved_models.h"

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
    /// The trainer's folder holds several models, and the listing is that of the one with this number.
    std::optional<SavedModels> models;
    int modelNumber = 0;
    /// The path named that model rather than the folder.
    bool isAlone = false;
};

/// Makes the path absolute and resolves links. Refuses a missing path, or a conversion's unfinished output.
Location resolvedSource(const Location& path);

/// Goes by file names, except that our own runs are opened to find their newest whole checkpoint.
Located locate(const Location& path, Task& task);

/// Finds one model of a trainer's folder that holds several. Fails if it is missing.
Located locateSavedModel(const Listing& folder, TrainerKind trainer, int number);

/// Does what listCheckpoints() does, in any store.
std::vector<Location> checkpointsIn(const Location& folder);

/// Says so if a checkpoint with a later number lies beside the one that was read.
std::optional<Finding> findNewerCheckpoint(const Located& located);

} // namespace shardscope
