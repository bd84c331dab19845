#pragma once

#include <string>

namespace shardscope::kernels {

/// Names the instruction set that the Highway kernels use on this CPU, and all that they were built for.
std::string describeInstructionSets();

} // namespace shardscope::kernels
