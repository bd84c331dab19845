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
/// Rounds up to a byte, and checks for overflow.
Index bytesOf(DType dtype, Index elements);
/// Accepts the real floating-point types of 8 bits or more, which convert to and from fp32.
bool isFloating(DType dtype);

/// Returns PyTorch's spelling without `torch.`, such as "bfloat16".
std::string_view nameOf(DType dtype);
/// Returns a name such as "BF16", or nothing if safetensors has no such type.
std::string_view safetensorsNameOf(DType dtype);
/// Returns a name such as "BFloat16Storage", or nothing if PyTorch saves this type in an untyped storage.
std::string_view storageClassOf(DType dtype);
/// Takes any of the three spellings above, or fp32, fp16 and bf16, in any letter case.
std::optional<DType> dtypeNamed(std::string_view name);

/// convertElements() can turn any real type into F16, BF16, F32 or F64.
bool canConvert(DType from, DType to);
/// Tells whether a finite value of one type can round to infinity in the other.
bool canOverflow(DType from, DType to);
/// The values must be F16, BF16 or F32.
bool holdsInfinity(DType dtype, const std::byte* values, Index count);
/// Rounds to nearest even. Both buffers are aligned for their types and do not overlap.
void convertElements(DType from, const std::byte* in, DType to, std::byte* out, Index count);

} // namespace shardscope
