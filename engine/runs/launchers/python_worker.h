#pragma once

#include <string>
#include <vector>

namespace shardscope {

/// Returns the command that is one rank of a run whose model transformers builds, up to the run's folder. Refuses, with
/// what it found, if no Python has all that this needs.
const std::vector<std::string>& pythonWorker();

} // namespace shardscope
