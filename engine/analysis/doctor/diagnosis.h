#pragma once

// The doctor's rules. docs/checking.md lists them with their thresholds.

#include "engine/analysis/doctor/layers.h"

namespace shardscope {

/// What each tensor's own values show.
std::vector<Finding> diagnoseValues(const Layout& layout, const Examination& examination);

/// What shows only across tensors, and in the state that is no tensor.
std::vector<Finding> diagnoseTraining(const Layout& layout, const Examination& examination,
                                      const std::vector<Layer>& layers);

/// The updates that the optimizer has made, if the checkpoint tells.
std::optional<Index> updatesOf(const Layout& layout);

} // namespace shardscope
