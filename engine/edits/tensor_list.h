#pragma once

// These edits change which tensors a layout lists, and in which groups. No value changes.

#include "engine/layout/layout.h"

#include <map>

namespace shardscope {

/// Keeps the tensors at these positions, in this order, and their places in the groups.
void keepTensors(Layout& layout, const std::vector<std::size_t>& positions);

/// Replaces the optimizer's groups. Their members become trainable, and all other parameters frozen.
void setGroups(Layout& layout, std::vector<ParameterGroup> groups);

/// Moves each nameless state to its parameter, both by position. Every member of the groups must be among the states.
void attachStates(Layout& layout, const std::map<std::size_t, std::size_t>& parameterOfState);

/// Makes the copy's weights a replica of the tensor's, so that a conversion compares all of them.
void addTiedCopy(Tensor& tensor, const Tensor& copy);

/// Records that stored values are not needed, because they follow from others. They then do not count as dropped.
void markRedundant(Layout& layout, const Content& content);

/// Joins matrices into a tensor with one more axis, in which each fills its box. Returns nothing unless they have the
/// same roles and types.
std::optional<Tensor> stackMatrices(const std::string& name, const Shape& shape,
                                    const std::vector<std::pair<const Tensor*, Box>>& matrices);

} // namespace shardscope
