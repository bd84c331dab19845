#pragma once

// Each scheme of quantization finds the scales of a weight by their names, and says how they apply.

#include "engine/edits/dequantize.h"
#include "engine/layout/layout_index.h"
#include "engine/layout/tensor_reader.h"

namespace shardscope::quantized {

/// A weight that can be dequantized.
struct Weight {
    Quantization quantization;
    Shape shape;
    DType dtype = DType::F32;
    /// This reads like "nf4 in blocks of 64".
    std::string description;
    /// These tensors mean nothing once the weight is dequantized.
    std::vector<const Tensor*> scales;
};

/// What the schemes look at.
struct Source {
    const TensorsByName& tensors;
    /// This is the model's `quantization_config`, or null.
    const Json& config;
    TensorReader& reader;
};

// A scheme returns nothing for a weight that is not its own. It refuses one whose meaning the files do not prove, and
// fails on one whose scales do not fit.
std::optional<Weight> asFloat8(const Source& source, const Tensor& codes);
std::optional<Weight> asBitsAndBytes4(const Source& source, const Tensor& codes);
std::optional<Weight> asBitsAndBytes8(const Source& source, const Tensor& codes);

/// Gives the values of the 256 codes of an 8-bit type.
std::vector<float> levelsOf(DType dtype);

/// Returns a copy of the tensor that has only its weight. Fails if it has none that holds real numbers.
Tensor weightOf(const Tensor& tensor);

} // namespace shardscope::quantized
