#pragma once

// A checkpoint's weights can outlive its damaged or missing optimizer files.

#include "engine/layout/layout.h"

namespace shardscope::deepspeed {

/// Drops the optimizer's state and adds a `missing_optimizer` finding. One unreadable master drops all, so that no
/// model mixes them with 16-bit weights. Returns null unless that leaves every weight, and no other error.
std::shared_ptr<const Layout> intactWeightsOf(const Layout& damaged);

/// Tells whether the fault is in the model file of a later ZeRO-3 rank, which holds nothing that was trained.
bool sparesTrainedParameters(const Finding& fault);

/// Tells whether this is a ZeRO rank's file that cannot be read. The other ranks' files say all that it held.
bool isLostShard(const File& file);

} // namespace shardscope::deepspeed
