#pragma once

// The ledger ensures that every tensor and file of the source is in the output, or is named as dropped.

#include "engine/formats/common/target_builder.h"

namespace shardscope {

/// Compares the finished target with the source, so that no reader or writer can drop anything unnoticed. Weights go
/// into Target::dropped, as does optimizer state if the output is to keep it. The rest is named in warnings.
void listWhatIsDropped(TargetBuilder& builder, bool keepsOptimizer);

} // namespace shardscope
