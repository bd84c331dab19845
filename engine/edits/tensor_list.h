#pragma once

// These edits change which tensors a layout lists, and in which groups. No value changes.

#include "engine/layout/layout.h"

namespace shardscope {

/// Keeps the tensors at these positions, in this order, and their places in the groups.
void keepTensors(Layout& layout, const std::vector<std::size_t>& positions);

/// Replaces the optimizer's groups. Their members become trainable, and all other parameters frozen.
void setGroups(Layout& layout, std::vector<ParameterGroup> groups);

/// Records that stored values are not needed, because they follow from others. They then do not count as dropped.
void markRedundant(Layout& layout, const Content& content);

/// Joins matrices into a tensor with one more axis, in which each fills its box. Returns nothing unless they have the
/// same roles and types, and all are stored.
std::optional<Tensor> stackMatrices(const std::string& name, const Shape& shape,
                                    const std::vector<std::pair<const Tensor*, Box>>& matrices);

} // namespace shardscope
