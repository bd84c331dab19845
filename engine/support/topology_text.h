#pragma once

#include "engine/support/topology.h"

namespace shardscope {

/// Returns a text such as "2 data × 4 tensor", which suits a heading such as "Ranks".
std::string describeRanks(const Topology& topology);
/// Returns a text such as "dp 2, tp 4, ZeRO stage 1", in the words of the options that set it.
std::string describeTopology(const Topology& topology);

} // namespace shardscope
