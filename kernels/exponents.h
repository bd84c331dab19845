#pragma once

// Finds NaN and Inf in stored floats of any width without decoding them, as fast as the cache delivers them.

#include <cstddef>
#include <cstdint>
#include <span>

namespace shardscope::kernels {

/// Whether any element has all the bits of its exponent set. `exponents` has those bits of 8 bytes of elements.
bool anyFullExponent(std::span<const std::byte> elements, std::uint64_t exponents);

namespace reference {
bool anyFullExponent(std::span<const std::byte> elements, std::uint64_t exponents);
} // namespace reference

} // namespace shardscope::kernels
