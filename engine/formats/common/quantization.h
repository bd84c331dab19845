#pragma once

// Quantized weights are codes, and mean nothing without their scales. Neither may be converted by itself.

#include "engine/layout/layout.h"

namespace shardscope {

/// Returns one of the tensors that holds codes or scales of a quantized weight, or null if none does.
const Tensor* findQuantized(const Layout& layout, const std::vector<const Tensor*>& tensors);

/// Refuses a target that changes the type of a quantized model's weights.
void requireQuantizedTypesKept(const Layout& source, const Layout& target);

} // namespace shardscope
