#pragma once

#include "engine/support/topology.h"

namespace shardscope {

/// "2 data × 4 tensor", under a heading such as "Ranks".
std::string describeRanks(const Topology& topology);
/// "dp 2, tp 4, ZeRO stage 1", in the words of the options that set it.
std::string describeTopology(const Topology& topology);

} // namespace shardscope
