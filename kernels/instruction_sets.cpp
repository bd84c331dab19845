#include "kernels/instruction_sets.h"

#include <hwy/targets.h>

namespace shardscope::kernels {

std::string describeInstructionSets() {
    std::string built;
    // Each target is a bit, and the best is the lowest.
    for (std::int64_t targets = HWY_TARGETS; targets != 0; targets &= targets - 1)
        built.append(" ").append(hwy::TargetName(targets & -targets));
    return std::string(hwy::TargetName(hwy::SupportedAndGeneratedTargets().front())) + " (built for" + built + ")";
}

} // namespace shardscope::kernels
