#pragma once

// Quantized weights are codes, and mean nothing without their scales. Neither may be converted by itself.

#include "engine/layout/layout.h"

namespace shardscope {

/// Returns the `quantization_config` of the layout's model, or null.
const Json& quantizationConfigOf(const Layout& layout);

/// Tells from its type and name whether a tensor holds codes, if the layout is quantized at all.
bool holdsCodes(const Layout& layout, const Tensor& tensor);
bool isQuantized(const Layout& layout);

/// Gives the name of the weight whose scales or settings bitsandbytes saves under this name, or else nothing.
std::string codesDescribedBy(const std::string& name);

/// Returns one of the tensors that holds codes or scales of a quantized weight, or null if none does.
const Tensor* findQuantized(const Layout& layout, const std::vector<const Tensor*>& tensors);

/// Refuses a target that changes the type of a quantized model's weights.
void requireQuantizedTypesKept(const Layout& source, const Layout& target);

} // namespace shardscope
