#include "engine/containers/crc32.h"

#include <isa-l/crc.h>
#include <zlib.h>

namespace shardscope {

std::uint32_t crc32Of(std::span<const std::byte> data, std::uint32_t before) {
    return crc32_gzip_refl(before, reinterpret_cast<const unsigned char*>(data.data()), data.size());
}

std::uint32_t combineCrc32(std::uint32_t first, std::uint32_t second, Index secondBytes) {
    return static_cast<std::uint32_t>(crc32_combine(first, second, secondBytes));
}

} // namespace shardscope
