#pragma once

// A layout also lists the files of other checkpoints that supply it with values.

#include "engine/layout/layout.h"

namespace shardscope {

/// The names of a base model's files start with this.
inline constexpr std::string_view baseFilePrefix = "the base's ";

/// Lists the other checkpoint's files in the layout, with `prefix` before their names. Returns its tensors, whose
/// pieces then lie in those files. Nothing in them counts as dropped if it is not used.
std::vector<Tensor> borrowTensors(Layout& layout, const Layout& other, std::string_view prefix);

} // namespace shardscope
