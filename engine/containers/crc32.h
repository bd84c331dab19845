#pragma once

#include "engine/support/arithmetic.h"

#include <span>

namespace shardscope {

/// Zip's CRC-32. `before` is that of the bytes so far.
std::uint32_t crc32Of(std::span<const std::byte> data, std::uint32_t before = 0);
/// The CRC of two runs of bytes, one after the other.
std::uint32_t combineCrc32(std::uint32_t first, std::uint32_t second, Index secondBytes);

} // namespace shardscope
