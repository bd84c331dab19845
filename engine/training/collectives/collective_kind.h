#pragma once

#include <cstdint>
#include <string_view>

namespace shardscope::training {

enum class CollectiveKind : std::uint8_t {
    AllReduce,     ///< The sum replaces the buffer.
    ReduceScatter, ///< This rank's part gets the sum, and the other parts are spoiled.
    AllGather,     ///< Every part gets its owner's values.
    AllToAll,      ///< Part r goes to rank r, and part r of `output` comes from it.
};

constexpr std::string_view nameOf(CollectiveKind kind) {
    constexpr std::string_view names[] = {"all_reduce", "reduce_scatter", "all_gather", "all_to_all"};
    return names[static_cast<int>(kind)];
}

} // namespace shardscope::training
