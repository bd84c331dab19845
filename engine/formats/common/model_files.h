#pragma once

// Model files make a folder of weights a Hugging Face model: its config, tokenizer, chat templates and code.

#include "engine/formats/common/format.h"

#include <map>

namespace shardscope {

/// Maps a file's name in a model's folder to its location.
using ModelFiles = std::map<std::string, Location>;

/// Merged folders get published, so this takes only the names that transformers saves, and the code that a config
/// refers to.
ModelFiles modelFilesIn(const Location& folder);

/// Tells by its content whether this is the config of a PEFT adapter, which `--model` takes too.
bool isAdapterConfig(const Location& file);

/// Sets Layout::model from `--model`, or else from a config.json among the shards or in the folder around them.
void findModel(LayoutBuilder& builder, const std::optional<Listing>& around);

/// Lists the model files beside the model's config, then those in the checkpoint's own folder, and then those in the
/// save folder above a tag. Those of a base model come last.
ModelFiles modelFilesOf(const Layout& layout);

/// Sets every floating-point `dtype` and `torch_dtype` in the text of a config.json.
std::string configWithType(std::string config, DType dtype);

} // namespace shardscope
