#pragma once

// Training any libtorch module with ZeRO or a 1-bit optimizer. Link Shardscope::training.
//
// The interface is RunConfig, and Cluster, Engine, Block and requireRepeatableKernels in shardscope::training. What
// Engine::state(), optimizer() and snapshot() return may change.

#include "engine/training/engine.h"
#include "engine/training/state/block.h"
#include "engine/training/state/device.h"
