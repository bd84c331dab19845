#pragma once

// AutoTP pads nothing, never cuts a key-value head, and spreads a remainder over the first ranks.

#include "engine/models/tensor_slices.h"

namespace shardscope::deepspeed {

/// Reads the config.json beside the checkpoint, as AutoTP does.
std::optional<Index> keyValueHeadsOf(const Layout& source);

/// Returns how an AutoTP run of `tp` ranks cuts the tensor along the axis of `split`. Refuses if that cannot be known.
Widths autoTpWidthsOf(const Layout& source, const Tensor& tensor, const Split& split, std::optional<Index> heads,
                      int tp);

} // namespace shardscope::deepspeed
