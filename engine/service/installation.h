#pragma once

#include <string>

namespace shardscope {

/// Returns the text of `--version`: the version, and then a line for each part that this machine has.
std::string describeInstallation();

} // namespace shardscope
