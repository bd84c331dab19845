#pragma once

#include "engine/layout/layout.h"

namespace shardscope {

/// Returns the type that the run held its parameters in.
DType trainingPrecisionOf(const Layout& layout);

/// Describes the same state for a run in another precision. Masters and moments keep every bit.
void setTrainingPrecision(Layout& layout, DType precision);

} // namespace shardscope
