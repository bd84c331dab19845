#pragma once

// These vector forms of kernels/float16.h give the same bits for every input. `out` is as long as `in`.

#include <cstdint>
#include <span>

namespace shardscope::kernels {

void widenBfloat16(std::span<const std::uint16_t> in, float* out);
void widenFloat16(std::span<const std::uint16_t> in, float* out);
void narrowToBfloat16(std::span<const float> in, std::uint16_t* out);
void narrowToFloat16(std::span<const float> in, std::uint16_t* out);

} // namespace shardscope::kernels
