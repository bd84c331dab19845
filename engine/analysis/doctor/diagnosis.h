#pragma once

// docs/checking.md lists the doctor's rules with their thresholds.

#include "engine/analysis/doctor/layers.h"

namespace shardscope {

/// Judges each tensor by its own values.
std::vector<Finding> diagnoseValues(const Layout& layout, const Examination& examination);

/// Judges what shows only across tensors, and in the state that is no tensor.
std::vector<Finding> diagnoseTraining(const Layout& layout, const Examination& examination,
                                      const std::vector<Layer>& layers);

/// Returns the number of updates that the optimizer has made, if the checkpoint tells.
std::optional<Index> updatesOf(const Layout& layout);

} // namespace shardscope
