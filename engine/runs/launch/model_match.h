#pragma once

// These functions check that stored weights are those of the config's model. Shapes do not prove it: heads,
// activations and rotations have none of their own.

#include "engine/layout/layout.h"
#include "engine/messages/run_config.h"

namespace shardscope {

/// Refuses a checkpoint whose tensors, or the config.json beside them, are of another model.
void requireSameModel(const Layout& layout, const RunConfig& config, std::vector<Finding>& findings);

/// Refuses a pretrained folder whose weights the config's model would lack, drop or misread.
void checkPretrainedWeights(const RunConfig& config, std::vector<Finding>& findings);

} // namespace shardscope
