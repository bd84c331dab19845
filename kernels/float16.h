#pragma once

// These scalar conversions between float and the two 16-bit formats round to nearest even, as PyTorch does.

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define SHARDSCOPE_HOST_DEVICE __host__ __device__
#else
#define SHARDSCOPE_HOST_DEVICE
#endif

namespace shardscope::kernels {

SHARDSCOPE_HOST_DEVICE inline std::uint32_t bitsOfFloat(float value) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    return bits;
}

SHARDSCOPE_HOST_DEVICE inline float floatOfBits(std::uint32_t bits) {
    float value = 0;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}

SHARDSCOPE_HOST_DEVICE inline float fromBfloat16(std::uint16_t value) {
    return floatOfBits(std::uint32_t{value} << 16);
}

SHARDSCOPE_HOST_DEVICE inline std::uint16_t toBfloat16(float value) {
    const std::uint32_t bits = bitsOfFloat(value);
    if ((bits & 0x7FFFFFFFU) > 0x7F800000U)
        return 0x7FC0;
    return static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

SHARDSCOPE_HOST_DEVICE inline float fromFloat16(std::uint16_t value) {
    const std::uint32_t sign = (value & 0x8000U) << 16;
    const std::uint32_t magnitude = value & 0x7FFFU;
    if (magnitude >= 0x7C00U)
        return floatOfBits(sign | 0x7F800000U | (magnitude << 13));
    if (magnitude < 0x0400U)
        return floatOfBits(sign | bitsOfFloat(static_cast<float>(magnitude) * 0x1p-24F));
    return floatOfBits(sign | ((magnitude << 13) + (112U << 23)));
}

SHARDSCOPE_HOST_DEVICE inline std::uint16_t toFloat16(float value) {
    const std::uint32_t sign = (bitsOfFloat(value) >> 16) & 0x8000U;
    const std::uint32_t magnitude = bitsOfFloat(value) & 0x7FFFFFFFU;
    std::uint32_t half = 0;
    if (magnitude >= (143U << 23)) // 65536 and above, or NaN
        half = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
    else if (magnitude < (113U << 23)) // subnormal: adding 0.5 makes the FPU round to a multiple of 2^-24
        half = bitsOfFloat(floatOfBits(magnitude) + 0.5F) - bitsOfFloat(0.5F);
    else
        half = (magnitude - (112U << 23) + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
    return static_cast<std::uint16_t>(sign | half);
}

} // namespace shardscope::kernels
