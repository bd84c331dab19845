#pragma once

// `--base` opens a checkpoint together with the model that supplies the frozen weights which it lacks.

#include "engine/layout/layout.h"

namespace shardscope {

/// Adds the base's files, and those of its tensors that the layout lacks, under the names that the run had for them.
/// Refuses a base that does not fit.
void addBase(Layout& layout, const Layout& base);

/// Gives a frozen copy of a tensor, with only its best weights.
Tensor frozenWeightsOf(const Tensor& tensor);

} // namespace shardscope
