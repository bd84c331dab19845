#pragma once

// Which parts of Shardscope this machine has.

#include "engine/service/messages/runs.h"

namespace shardscope {

/// What `--version` prints: the version, and then a line for each part.
std::string describeInstallation();

/// planRun(), with the package to install if there is no worker, and an error if the worker finds no libtorch.
RunPlan planInstalledRun(const RunSpec& spec);

} // namespace shardscope
