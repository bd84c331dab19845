#pragma once

#include "engine/messages/run_config.h"

namespace shardscope::training {

/// An error's message as it is, unless it says that memory ran out: then where that was, and what would help.
std::string explainOutOfMemory(const std::string& message, const RunConfig& config, std::string_view phase, Index step);

} // namespace shardscope::training
