#pragma once

#include "engine/messages/runs.h"

namespace shardscope {

/// Predicts the memory and traffic of one rank from the config alone.
Prediction predict(const RunConfig& config);

/// Returns a line such as "GPT-2, AdamW, ZeRO-2, bf16".
std::string describe(const RunConfig& config);

} // namespace shardscope
