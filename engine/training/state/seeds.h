#pragma once

#include <cstdint>
#include <initializer_list>

namespace shardscope::training {

/// A well-mixed hash. All randomness of a run is such a function of its seed and a position, so none has to be saved.
constexpr std::uint64_t mixed(std::initializer_list<std::int64_t> values) {
    std::uint64_t hash = 0;
    for (const std::int64_t value : values) { // one SplitMix64 round each
        hash += static_cast<std::uint64_t>(value) + 0x9E3779B97F4A7C15U;
        hash = (hash ^ hash >> 30) * 0xBF58476D1CE4E5B9U;
        hash = (hash ^ hash >> 27) * 0x94D049BB133111EBU;
        hash ^= hash >> 31;
    }
    return hash;
}

} // namespace shardscope::training
