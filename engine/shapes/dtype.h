#pragma once

#include "engine/support/arithmetic.h"

#include <cstddef>
#include <optional>
#include <string_view>

namespace shardscope {

// clang-format off
enum class DType : std::uint8_t {
    Bool, U8, I8, U16, I16, U32, I32, U64, I64,
    F16, BF16, F32, F64, C32, C64, C128,
    F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0, F4, F4x2, F6E2M3, F6E3M2,
};
// clang-format on

int bitsOf(DType dtype);
/// Rounded up to whole bytes; checked for overflow.
Index bytesOf(DType dtype, Index elements);
/// Real floating-point types of 8 bits or more: those that convert to and from fp32.
bool isFloating(DType dtype);

/// As PyTorch spells it, without `torch.`: "bfloat16".
std::string_view nameOf(DType dtype);
/// "BF16"; empty if safetensors has no such type.
std::string_view safetensorsNameOf(DType dtype);
/// "BFloat16Storage"; empty if PyTorch saves this type in an untyped storage.
std::string_view storageClassOf(DType dtype);
/// Takes any of the three spellings above, or fp32, fp16 and bf16, in any letter case.
std::optional<DType> dtypeNamed(std::string_view name);

/// Whether convertElements() can do it: any real type becomes F16, BF16, F32 or F64.
bool canConvert(DType from, DType to);
/// Whether a finite value of one type can round to infinity in the other.
bool canOverflow(DType from, DType to);
/// Whether any of the values, which are F16, BF16 or F32, is infinite.
bool holdsInfinity(DType dtype, const std::byte* values, Index count);
/// Rounds to nearest even. Both buffers are aligned for their types and do not overlap.
void convertElements(DType from, const std::byte* in, DType to, std::byte* out, Index count);

} // namespace shardscope
