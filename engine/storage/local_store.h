#pragma once

#include "engine/storage/store.h"

namespace shardscope {

/// Its keys are the paths of this machine's file systems.
Store& localStore();

} // namespace shardscope
