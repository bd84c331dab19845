#pragma once

#include "engine/messages/run_config.h"

namespace shardscope::training {

/// If the message says that memory ran out, adds where that was and what would help. Other messages pass unchanged.
std::string explainOutOfMemory(const std::string& message, const RunConfig& config, std::string_view phase, Index step);

} // namespace shardscope::training
