#pragma once

// PEFT wraps a model and some of its modules, and saves an adapter without the name that it has in the model.

#include "engine/formats/common/model_files.h"

namespace shardscope::consolidated {

/// Tells whether these names, which have no other wrappers, are those of a PEFT model.
bool areOfPeft(const std::vector<std::string>& names);

/// Gives the name under which `save_pretrained` writes a tensor of a PEFT model.
std::string savedAdapterName(std::string name);

/// Refuses the tensors of a PEFT model if they would not load as an adapter's folder.
void requireAdapter(const std::vector<std::string>& names, const ModelFiles& files);

} // namespace shardscope::consolidated
