#pragma once

// These are the parts of checkConfig(). Each fills its share of the config, from what the earlier ones have read.

#include "engine/messages/run_config.h"
#include "engine/runs/config/config_section.h"

namespace shardscope {

void readModel(ConfigSection& root, RunConfig& config, std::vector<Finding>& findings);
void readMoe(ConfigSection& root, RunConfig& config);
void readOptimizer(ConfigSection& root, RunConfig& config);
void readScheduler(ConfigSection& root, RunConfig& config);

} // namespace shardscope
