#pragma once

#include "engine/storage/location.h"
#include "engine/support/task.h"

namespace shardscope {

/// Copies a file, or all files in and below a folder, from any store to any other. It is published as a conversion's
/// output is, in the place of a checkpoint that is there. Fails if the source changes meanwhile.
void copyCheckpoint(const Location& source, const Location& destination, Task& task);

} // namespace shardscope
