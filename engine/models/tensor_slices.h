#pragma once

// These functions join tensor-parallel slices into a logical tensor, and cut one for another degree.

#include "engine/layout/tensor_reader.h"
#include "engine/models/split_rules.h"

namespace shardscope {

/// The sizes along the split axis are indexed by part and then by rank.
using Widths = std::vector<std::vector<Index>>;
/// Divides each rank's size in the ratio of the parts.
Widths widthsOf(const std::string& name, const Split& split, const std::vector<Index>& sizeByRank);

/// Close values may be copies that drifted, or slices of one constant. Equal ones are more than one constant.
enum class Likeness : std::uint8_t { Unknown, Distinct, Close, Equal };
/// Compares a few hundred of the first rank's values with those of every other rank.
Likeness likenessOf(const std::vector<const Tensor*>& slices, TensorReader& reader);

/// Sets how the ranks' full copies of a content give its value.
void combineCopies(SplitKind kind, Content& content);

/// `slices` are the ranks' own tensors, in rank order. Without a rule they are stacked, so that nothing is lost.
Tensor joinSlices(const std::vector<const Tensor*>& slices, const SplitRule& rule, std::optional<Index> vocabularySize);

/// Returns the split with the `slices` and `shapes` of `tp` ranks. A vocabulary is first padded to `rows`.
Split cutTensor(const Tensor& tensor, Split split, int tp, Index rows);
/// Cuts the tensor into slices of the given widths, without padding.
Split cutTensor(const Tensor& tensor, Split split, const Widths& widths);

} // namespace shardscope
