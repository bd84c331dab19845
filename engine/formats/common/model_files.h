#pragma once

// The files that make a folder of weights a Hugging Face model: its config, tokenizer, chat templates and code.

#include "engine/layout/layout.h"

#include <map>

namespace shardscope {

/// Paths by their names in a model's folder.
using ModelFiles = std::map<std::string, Location>;

/// Merged folders get published, so this takes only the names that transformers saves, and the code that a config
/// refers to.
ModelFiles modelFilesIn(const Location& folder);

/// The model files in the checkpoint's own folder, and then those in the save folder above a tag.
ModelFiles modelFilesOf(const Layout& layout);

/// The text of a config.json, with every floating-point `dtype` and `torch_dtype` set to the type.
std::string configWithType(std::string config, DType dtype);

} // namespace shardscope
