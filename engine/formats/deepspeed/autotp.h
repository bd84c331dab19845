#pragma once

// AutoTP pads nothing, gives each rank whole key-value heads, and spreads a remainder over the first ranks.

#include "engine/models/tensor_slices.h"

namespace shardscope::deepspeed {

/// From the config.json beside the checkpoint, as AutoTP reads it.
std::optional<Index> keyValueHeadsOf(const Layout& source);

/// How an AutoTP job of `tp` ranks cuts the tensor along the axis of `split`. Refuses if that cannot be known.
Widths autoTpWidthsOf(const Layout& source, const Tensor& tensor, const Split& split, std::optional<Index> heads,
                      int tp);

} // namespace shardscope::deepspeed
