#pragma once

// `PeftModel.from_pretrained` loads a folder with an adapter's tensors and its config. It passes over tensors that the
// config does not describe, and leaves those that are missing as they were initialised.

#include "engine/formats/common/model_files.h"
#include "engine/messages/checkpoint.h"

namespace shardscope::consolidated {

inline constexpr const char* adapterConfigFile = "adapter_config.json";

struct Adapter {
    /// The folder is empty or ends in a slash. PEFT gives a model's further adapters folders of their own.
    std::string folder;
    Location config;
    std::vector<const Tensor*> tensors;
};

/// Tells whether these names, which have no other wrappers, are those of a model with an adapter.
bool areOfPeft(const std::vector<std::string>& names, const ModelFiles& files);
bool holdsAdapter(const Layout& layout, const MergeRequest& request);
/// Tells whether the layout also has the weights that the adapter is added to.
bool holdsBaseOfAdapter(const Layout& layout);

/// Leaves out what a wrapper holds beside the model, such as a value head.
std::vector<const Tensor*> tensorsOfPeftModel(const Layout& layout);

/// Gives the name of a tensor in an adapter's file.
std::string nameInAdapterFile(std::string name);

/// Adds the files that lie beside the adapter config of `--model` to the source's own.
ModelFiles modelFilesFor(const Layout& layout, const MergeRequest& request);

/// Lists the adapters to write. Refuses one that has no config, or that its config does not describe.
std::vector<Adapter> adaptersOf(const Layout& layout, const MergeRequest& request);

} // namespace shardscope::consolidated
