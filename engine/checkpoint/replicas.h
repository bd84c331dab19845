#pragma once

#include "engine/checkpoint/tensor_reader.h"
#include "engine/support/task.h"

namespace shardscope {

/// Whether the content has several replicas that must agree.
bool hasEqualReplicas(const Content& content);

/// Reads every replica. A "replicas_differ" finding gives the largest difference, its element and its file.
std::optional<Finding> compareReplicas(const Layout& layout, const Tensor& tensor, const Content& content,
                                       TensorReader& reader, Task& task);

/// The same for all of `contents` that have equal replicas, on all cores.
std::vector<Finding> compareReplicas(const Layout& layout,
                                     std::vector<std::pair<const Tensor*, const Content*>> contents, Task& task);

/// The tensors that a rule joins along an axis although two tensor-parallel ranks start with the same values, as
/// copies would. It reads a few hundred values of each.
std::vector<std::string> copiesTakenForSlices(const Layout& layout);

} // namespace shardscope
