#pragma once

// A writer's name tells others on its host whether it is still alive.

#include "engine/support/process.h"

namespace shardscope {

std::string newWriterName();
Liveness livenessOfWriter(const std::string& name);

} // namespace shardscope
