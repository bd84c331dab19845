#pragma once

#include "engine/layout/tensor_reader.h"
#include "engine/support/task.h"

namespace shardscope {

namespace finding {
/// This note names the tensors of which several pipeline stages each train their own copy. The copies are the replicas.
inline constexpr std::string_view stageCopies = "stage_copies";
} // namespace finding

/// A part without elements has no file.
std::optional<FileId> firstFileOf(const Part& part);
/// Returns the tensor-parallel rank and the stage on which a replica starts.
Coordinates holderOf(const Layout& layout, const Replica& replica);
/// Returns the first replica of each stage if a `stage_copies` finding names the tensor, and otherwise nothing.
std::vector<std::size_t> stageCopiesOf(const Layout& layout, const Tensor& tensor, const Content& content);

bool hasEqualReplicas(const Content& content);

/// Reads every replica. A "replicas_differ" finding gives the largest difference, its element and its file.
std::optional<Finding> compareReplicas(const Layout& layout, const Tensor& tensor, const Content& content,
                                       TensorReader& reader, Task& task);

/// Compares all of `contents` that have equal replicas, on all cores.
std::vector<Finding> compareReplicas(const Layout& layout,
                                     std::vector<std::pair<const Tensor*, const Content*>> contents, Task& task);

} // namespace shardscope
