#pragma once

// The one account of a conversion: every tensor and file of the source is in the output, or is named as dropped.

#include "engine/formats/common/target_builder.h"

namespace shardscope {

/// Compares the finished target with the source, so that no reader or writer can drop anything unnoticed. Weights are
/// listed as losses, and so is optimizer state if the output is to keep it. The rest is named in warnings.
void listWhatIsDropped(TargetBuilder& builder, bool keepsOptimizer);

} // namespace shardscope
