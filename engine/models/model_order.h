#pragma once

// Optimizers hold parameters in the order in which the model lists them. Where the files do not record that order, the
// model's family does.

#include "engine/layout/layout.h"

namespace shardscope {

/// Gives optimizer state that was saved by position to its parameters, if their order and shapes leave one way to do
/// so.
void nameOptimizerState(Layout& layout);

/// Puts the members of each group in the model's order, if they are listed as FSDP1 lists its flat parameters.
void orderAsModel(Layout& layout);

/// Gives weights the one group that an optimizer makes of `model.parameters()`, if they are exactly the model's.
void groupAllParameters(Layout& layout);

} // namespace shardscope
