#pragma once

// AutoTP pads nothing, never cuts a key-value head, and spreads a remainder over the first ranks.

#include "engine/models/tensor_slices.h"

namespace shardscope::deepspeed {

struct AutoTpPlan {
    /// This is the `universal_checkpoint_info` that the run would save.
    py::Value info;
    /// The run needs these keys under `tensor_parallel`, beside its size.
    py::Value config;
};

/// Returns nothing for a model whose cut is not known. The tensors are one rank's slices out of `ranks`.
std::optional<AutoTpPlan> autoTpPlanOf(const Layout& layout, const std::vector<const Tensor*>& tensors, int ranks);

/// Looks in the model's config, as AutoTP does.
std::optional<Index> keyValueHeadsOf(const Layout& source);

/// Returns how an AutoTP run of `tp` ranks cuts the tensor along the axis of `split`. Refuses if that cannot be known.
Widths autoTpWidthsOf(const Layout& source, const Tensor& tensor, const Split& split, std::optional<Index> heads,
                      int tp);

} // namespace shardscope::deepspeed
