#pragma once

// These vector forms of kernels/float16.h give the same bits for every input. `out` is as long as `in`.
// The halves are bfloat16 if `bfloat` is set, and otherwise float16.

#include <cstdint>
#include <span>

namespace shardscope::kernels {

void widenToFloats(bool bfloat, std::span<const std::uint16_t> in, float* out);
void narrowFloats(bool bfloat, std::span<const float> in, std::uint16_t* out);

} // namespace shardscope::kernels
