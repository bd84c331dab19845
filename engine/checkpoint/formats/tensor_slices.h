#pragma once

// Joining tensor-parallel slices into a logical tensor, and cutting one for another degree.

#include "engine/checkpoint/formats/split_rules.h"

namespace shardscope {

/// `slices` are the ranks' own tensors, in rank order. Without a rule they are stacked, so that nothing is lost.
Tensor joinSlices(const std::vector<const Tensor*>& slices, const SplitRule& rule, std::optional<Index> vocabularySize);

/// The split with the `slices` and `shapes` of `tp` ranks. A vocabulary is first padded to `rows`.
Split cutTensor(const Tensor& tensor, Split split, int tp, Index rows);

} // namespace shardscope
