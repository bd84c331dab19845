#pragma once

// A ZeRO-3 or FSDP run can save weights without gathering them. The file is then intact, but the model is not in it.

#include "engine/formats/common/layout_builder.h"

namespace shardscope::consolidated {

/// Reports a model's file without tensors, and parameters that are placeholders or one rank's flat piece.
void reportUngathered(LayoutBuilder& builder);

/// Warns if the weights that a trainer exported beside its shards are damaged or ungathered.
void checkModelCopies(LayoutBuilder& builder, const Listing& trainerFolder);

} // namespace shardscope::consolidated
