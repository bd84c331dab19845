#pragma once

// A model's folder differs from the model in memory, which is what a training run loads into.

#include "engine/layout/layout.h"

namespace shardscope {

/// Makes one tensor of those that the config ties, where the files hold a copy under each name. This reads their first
/// values, as a run may have trained them apart.
void tieAsInConfig(Layout& layout);

/// Tells whether the layout holds weights as `save_pretrained` writes them, without an optimizer that names them.
bool isSavedModel(const Layout& layout);

/// Gives the tensors the names, order, ties and stacked experts that transformers has in memory. A layout stays as it
/// is if its model is not known.
Layout inMemoryForm(Layout layout);

} // namespace shardscope
