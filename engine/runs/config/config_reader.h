#pragma once

#include "engine/messages/run_config.h"
#include "engine/models/family.h"

namespace shardscope {

struct CheckedConfig {
    /// The config is fit to run only if no finding is an error.
    RunConfig config;
    /// Each message starts with the key's path.
    std::vector<Finding> findings;
};

/// Gives a merged document its meaning, and finds all that is wrong with it. The only file that it reads is a
/// pretrained model's config.json and tokenizer. A rank that has built an external model gives its `parameters`.
CheckedConfig checkConfig(const Json& document, int ranks, DeviceChoice device = DeviceChoice::Cpu,
                          const std::vector<ParameterSpec>& parameters = {});

/// Reads the DeepSpeed config of a script that brings its own model, of that width if it is known, and its own data.
CheckedConfig checkScriptConfig(const Json& document, int ranks, DeviceChoice device,
                                const std::vector<ParameterSpec>& parameters, std::optional<Index> width);

/// Reads the model that a folder's config.json describes. The rest of the config keeps its defaults.
CheckedConfig checkModelFolder(const fs::path& folder);

/// The config may have errors, but must come from one of the functions above, and have a built-in model.
ModelSpec modelSpecOf(const RunConfig& config);

/// Tells whether the error leaves the config without a value, or with values that do not fit together. After any other,
/// it still describes the run well enough to predict its memory and draw its partitions.
bool spoilsConfig(const Finding& finding);
/// Refuses, with every error and its advice, if there is one.
void refuseErrors(const std::vector<Finding>& findings);

} // namespace shardscope
