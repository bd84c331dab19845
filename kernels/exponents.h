#pragma once

// Finds NaN and Inf in stored floats of any width without decoding them, as fast as the cache delivers them.

#include <cstddef>
#include <cstdint>
#include <span>

namespace shardscope::kernels {

/// Tells whether any element has all its exponent's bits set. `exponents` has those bits of 8 bytes of elements.
bool anyFullExponent(std::span<const std::byte> elements, std::uint64_t exponents);

namespace reference {
bool anyFullExponent(std::span<const std::byte> elements, std::uint64_t exponents);
} // namespace reference

} // namespace shardscope::kernels
