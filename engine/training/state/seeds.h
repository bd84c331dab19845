#pragma once

#include "engine/support/arithmetic.h"

#include <bit>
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

/// Shuffles without a table: a Feistel network is applied to `index` until the result is below `count`.
inline Index shuffled(Index index, Index count, std::uint64_t key) {
    const int half = (static_cast<int>(std::bit_width(static_cast<std::uint64_t>(count))) + 1) / 2;
    const Index low = (Index{1} << half) - 1;
    do {
        for (int round = 0; round < 4; ++round) {
            const auto noise = static_cast<Index>(mixed({static_cast<Index>(key), round, index & low}));
            index = (index & low) << half | (((index >> half) ^ noise) & low);
        }
    } while (index >= count);
    return index;
}

} // namespace shardscope::training
