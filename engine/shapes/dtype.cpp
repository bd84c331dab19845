#include "engine/shapes/dtype.h"

#include "kernels/convert.h"
#include "kernels/float16.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

namespace shardscope {
namespace {

struct Traits {
    int bits;
    bool floating;
    std::string_view torch;
    std::string_view safetensors;
    std::string_view storage;
};

// The rows are in the order of DType.
constexpr std::array<Traits, 25> traits{{
    {8, false, "bool", "BOOL", "BoolStorage"},
    {8, false, "uint8", "U8", "ByteStorage"},
    {8, false, "int8", "I8", "CharStorage"},
    {16, false, "uint16", "U16", ""},
    {16, false, "int16", "I16", "ShortStorage"},
    {32, false, "uint32", "U32", ""},
    {32, false, "int32", "I32", "IntStorage"},
    {64, false, "uint64", "U64", ""},
    {64, false, "int64", "I64", "LongStorage"},
    {16, true, "float16", "F16", "HalfStorage"},
    {16, true, "bfloat16", "BF16", "BFloat16Storage"},
    {32, true, "float32", "F32", "FloatStorage"},
    {64, true, "float64", "F64", "DoubleStorage"},
    {32, false, "complex32", "", ""},
    {64, false, "complex64", "C64", "ComplexFloatStorage"},
    {128, false, "complex128", "", "ComplexDoubleStorage"},
    {8, true, "float8_e4m3fn", "F8_E4M3", ""},
    {8, true, "float8_e5m2", "F8_E5M2", ""},
    {8, true, "float8_e4m3fnuz", "F8_E4M3FNUZ", ""},
    {8, true, "float8_e5m2fnuz", "F8_E5M2FNUZ", ""},
    {8, true, "float8_e8m0fnu", "F8_E8M0", ""},
    {4, false, "float4_e2m1", "F4", ""},
    {8, false, "float4_e2m1fn_x2", "", ""},
    {6, false, "float6_e2m3", "F6_E2M3", ""},
    {6, false, "float6_e3m2", "F6_E3M2", ""},
}};

const Traits& traitsOf(DType dtype) {
    return traits[static_cast<std::size_t>(dtype)];
}

float fromFloat8(DType dtype, std::uint8_t bits) {
    if (dtype == DType::F8E5M2)
        return kernels::fromFloat16(static_cast<std::uint16_t>(bits << 8));
    if (dtype == DType::F8E8M0)
        return bits == 0xFF ? NAN : std::ldexp(1.0F, bits - 127);
    if (dtype == DType::F8E4M3 ? (bits & 0x7F) == 0x7F : bits == 0x80)
        return NAN;
    const int mantissaBits = dtype == DType::F8E5M2Fnuz ? 2 : 3;
    const int bias = dtype == DType::F8E4M3 ? 7 : dtype == DType::F8E4M3Fnuz ? 8 : 16;
    const int exponent = (bits & 0x7F) >> mantissaBits;
    const int mantissa = (bits & ((1 << mantissaBits) - 1)) | (exponent > 0 ? 1 << mantissaBits : 0);
    const float magnitude = std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - mantissaBits);
    return (bits & 0x80) != 0 ? -magnitude : magnitude;
}

template <class In, class Out>
void cast(const std::byte* in, Out* out, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i)
        out[i] = static_cast<Out>(reinterpret_cast<const In*>(in)[i]);
}

template <class Out>
void widen(DType from, const std::byte* in, Out* out, std::size_t count) {
    const auto* halves = reinterpret_cast<const std::uint16_t*>(in);
    switch (from) {
    case DType::Bool:
    case DType::U8:
        return cast<std::uint8_t>(in, out, count);
    case DType::I8:
        return cast<std::int8_t>(in, out, count);
    case DType::U16:
        return cast<std::uint16_t>(in, out, count);
    case DType::I16:
        return cast<std::int16_t>(in, out, count);
    case DType::U32:
        return cast<std::uint32_t>(in, out, count);
    case DType::I32:
        return cast<std::int32_t>(in, out, count);
    case DType::U64:
        return cast<std::uint64_t>(in, out, count);
    case DType::I64:
        return cast<std::int64_t>(in, out, count);
    case DType::F32:
        return cast<float>(in, out, count);
    case DType::F64:
        return cast<double>(in, out, count);
    default:
        for (std::size_t i = 0; i < count; ++i)
            out[i] = from == DType::F16    ? kernels::fromFloat16(halves[i])
                     : from == DType::BF16 ? kernels::fromBfloat16(halves[i])
                                           : fromFloat8(from, static_cast<std::uint8_t>(in[i]));
    }
}

/// Blocks of a fixed size, without an early exit, let the compiler use vectors.
template <class Bits>
bool holdsMagnitude(const std::byte* bytes, Index count, Bits magnitude) {
    constexpr Index block = 256;
    constexpr Bits withoutSign = std::numeric_limits<Bits>::max() / 2;
    const auto* values = reinterpret_cast<const Bits*>(bytes);
    Bits found = 0;
    Index at = 0;
    for (; at + block <= count; at += block)
        for (Index i = 0; i < block; ++i)
            found |= static_cast<Bits>((values[at + i] & withoutSign) == magnitude);
    for (; at < count; ++at)
        found |= static_cast<Bits>((values[at] & withoutSign) == magnitude);
    return found != 0;
}

} // namespace

int bitsOf(DType dtype) {
    return traitsOf(dtype).bits;
}

Index bytesOf(DType dtype, Index elements) {
    return ceilDiv(checkedMultiply(elements, bitsOf(dtype)), 8);
}

bool isFloating(DType dtype) {
    return traitsOf(dtype).floating;
}

std::string_view nameOf(DType dtype) {
    return traitsOf(dtype).torch;
}

std::string_view safetensorsNameOf(DType dtype) {
    return traitsOf(dtype).safetensors;
}

std::string_view storageClassOf(DType dtype) {
    return traitsOf(dtype).storage;
}

std::optional<DType> dtypeNamed(std::string_view name) {
    const auto is = [name](std::string_view spelling) {
        return !name.empty() && name.size() == spelling.size() &&
               strncasecmp(name.data(), spelling.data(), name.size()) == 0;
    };
    for (std::size_t i = 0; i < traits.size(); ++i)
        if (is(traits[i].storage) || is(traits[i].safetensors) || is(traits[i].torch))
            return static_cast<DType>(i);
    if (is("fp16") || is("half"))
        return DType::F16;
    if (is("fp32") || is("float"))
        return DType::F32;
    return is("fp64") ? std::optional(DType::F64) : std::nullopt;
}

bool canConvert(DType from, DType to) {
    return from == to || ((isFloating(from) || from <= DType::I64) && isFloating(to) && bitsOf(to) >= 16);
}

bool canOverflow(DType from, DType to) {
    return from != to && (to == DType::F16 || (to == DType::BF16 && from == DType::F32) || from == DType::F64);
}

bool holdsInfinity(DType dtype, const std::byte* values, Index count) {
    if (dtype == DType::F32)
        return holdsMagnitude<std::uint32_t>(values, count, 0x7F80'0000);
    return holdsMagnitude<std::uint16_t>(values, count, dtype == DType::F16 ? 0x7C00 : 0x7F80);
}

void convertElements(DType from, const std::byte* in, DType to, std::byte* out, Index elements) {
    if (!canConvert(from, to))
        refuse("{} cannot be converted to {}", nameOf(from), nameOf(to));
    const auto count = static_cast<std::size_t>(elements);
    const std::span halves(reinterpret_cast<const std::uint16_t*>(in), count);
    const std::span floats(reinterpret_cast<const float*>(in), count);
    if (from == to) {
        std::copy_n(in, bytesOf(from, elements), out);
    } else if (to == DType::F64) {
        widen(from, in, reinterpret_cast<double*>(out), count);
    } else if (to == DType::F32 && (from == DType::F16 || from == DType::BF16)) {
        kernels::widenToFloats(from == DType::BF16, halves, reinterpret_cast<float*>(out));
    } else if (to == DType::F32) {
        widen(from, in, reinterpret_cast<float*>(out), count);
    } else if (from == DType::F32) {
        kernels::narrowFloats(to == DType::BF16, floats, reinterpret_cast<std::uint16_t*>(out));
    } else {
        std::array<float, 2048> wide;
        auto* via = reinterpret_cast<std::byte*>(wide.data());
        for (Index done = 0; done < elements; done += std::ssize(wide)) {
            const Index step = std::min(std::ssize(wide), elements - done);
            convertElements(from, in + bytesOf(from, done), DType::F32, via, step);
            convertElements(DType::F32, via, to, out + bytesOf(to, done), step);
        }
    }
}

} // namespace shardscope
