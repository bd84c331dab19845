#pragma once

// Which parts of Shardscope this machine has.

#include <string>

namespace shardscope {

/// What `--version` prints: the version, and then a line for each part.
std::string describeInstallation();

} // namespace shardscope
