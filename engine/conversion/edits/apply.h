#pragma once

// Applying edits reads no values, so every command and view works on an edited checkpoint before it is written.

#include "engine/layout/layout.h"
#include "engine/messages/checkpoint.h"

namespace shardscope {

using InputOpener = std::function<std::shared_ptr<const Layout>(const CheckpointRef&)>;

/// Applies the edits of `checkpoint` in order, for an output in this format. A refusal names the edit.
Layout withEdits(Layout stored, const CheckpointRef& checkpoint, const InputOpener& open, std::string_view format);

/// Tells whether the optimizer that loads this format counts steps for each parameter by itself.
bool keepsStepOfEachParameter(std::string_view format);

} // namespace shardscope
