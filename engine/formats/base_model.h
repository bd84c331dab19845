#pragma once

// `--base` opens a checkpoint together with the model that supplies the frozen weights which it lacks.

#include "engine/layout/layout.h"

namespace shardscope {

/// Adds the base's files, and those of its tensors that the layout lacks, under the names that the run had for them.
/// Refuses a base that does not fit.
void addBase(Layout& layout, const Layout& base);

/// Appends the other layout's files, without counting what they hold as the layout's own. Returns the first one's id.
FileId borrowFiles(Layout& layout, const Layout& other);

/// Gives a frozen copy of the best weights of a tensor whose files were borrowed.
Tensor borrowWeights(const Tensor& tensor, FileId firstFile);

} // namespace shardscope
