#pragma once

#include "engine/messages/runs.h"

namespace shardscope {

/// Memory and traffic of one rank, from the config alone. docs/runs.md gives the formulas.
Prediction predict(const RunConfig& config);

/// "GPT-2, AdamW, ZeRO-2, bf16".
std::string describe(const RunConfig& config);

} // namespace shardscope
