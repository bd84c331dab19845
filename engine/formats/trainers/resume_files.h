#pragma once

// The Trainer and Accelerate resume from these files around the shards, and look for the shards under names of their
// own.

#include "engine/formats/common/format.h"

namespace shardscope {

/// Gives the files that the format's writer has made the names that Accelerate looks for.
void nameFilesAsAccelerate(TargetBuilder& builder);

/// Gives each rank of the output a random state. `saved` maps the source's ranks to their files.
void dealRandomStates(TargetBuilder& builder, const std::map<int, Location>& saved);

/// Adds the files of the scheduler and the loss scaler, where DeepSpeed had held those and the output has none yet.
void addSchedulerAndScaler(TargetBuilder& builder);

} // namespace shardscope
