#pragma once

// A quantized tensor stores a code for each element, and a scale for each block of elements.

#include "engine/layout/layout.h"

namespace shardscope {

/// Element i is `levels[code i] * scale of its block * factor + offset`, rounded to fp32 after each operation.
struct Quantization {
    /// The name is that of the codes' type, such as "nf4".
    std::string name;
    /// Only the bytes of this tensor count, whatever its shape and type.
    Tensor codes;
    /// There are 256 levels, or 16 if a byte holds two codes, of which the high one comes first.
    std::vector<float> levels;
    /// The scales are in the order of the blocks, and may be quantized themselves.
    Tensor scales;
    /// The elements are seen as matrices of this size, which are cut into blocks. The last blocks may be smaller.
    struct Size {
        Index rows = 1;
        Index columns = 1;
        bool operator==(const Size&) const = default;
    } matrix, block;
    float factor = 1;
    float offset = 0;
};

/// Gives the weights that the codes stand for, rounded to `dtype`.
Content dequantize(Quantization quantization, DType dtype);

/// Returns null unless dequantize() made the content.
const Quantization* quantizationOf(const Content& content);

} // namespace shardscope
