#pragma once

#include "engine/support/arithmetic.h"

#include <span>

namespace shardscope {

/// Computes zip's CRC-32. `before` is the CRC of the preceding bytes.
std::uint32_t crc32Of(std::span<const std::byte> data, std::uint32_t before = 0);
/// Returns the CRC of two runs of bytes, one after the other.
std::uint32_t combineCrc32(std::uint32_t first, std::uint32_t second, Index secondBytes);

} // namespace shardscope
