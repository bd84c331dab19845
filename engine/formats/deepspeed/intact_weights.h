#pragma once

// The weights of a checkpoint whose optimizer files are damaged or missing.

#include "engine/layout/layout.h"

namespace shardscope::deepspeed {

/// The layout without the optimizer's state, whose loss is a `missing_optimizer` finding. If any master is lost all are
/// dropped, so that no model mixes them with 16-bit weights. Null unless that leaves every weight, and no other error.
std::shared_ptr<const Layout> intactWeightsOf(const Layout& damaged);

} // namespace shardscope::deepspeed
