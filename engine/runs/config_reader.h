#pragma once

#include "engine/runs/config.h"

namespace shardscope {

struct CheckedConfig {
    /// Fit to run only if no finding is an error.
    RunConfig config;
    /// Each message starts with the key's path.
    std::vector<Finding> findings;
};

/// Gives a merged document its meaning, and finds all that is wrong with it. The only file that it reads is a
/// pretrained model's config.json.
CheckedConfig checkConfig(const Json& document, int ranks, DeviceChoice device = DeviceChoice::Cpu);

bool hasErrors(const std::vector<Finding>& findings);
/// Refuses, with every error and its advice, if there is one.
void refuseErrors(const std::vector<Finding>& findings);

} // namespace shardscope
