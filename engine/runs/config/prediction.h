#pragma once

#include "engine/layout/layout.h"
#include "engine/messages/checkpoint.h"
#include "engine/messages/run_config.h"
#include "engine/messages/runs.h"

namespace shardscope {

/// Predicts the memory and traffic of one rank from the config alone. It needs a built-in model.
Prediction predict(const RunConfig& config);

/// Returns a line such as "GPT-2, AdamW, ZeRO-2, bf16".
std::string describe(const RunConfig& config);

/// Lays out the checkpoint that a run would save, with the writer that would save it. Its files do not exist, so it can
/// be drawn but not read.
Layout plannedLayout(const PlannedRun& run, const std::string& title);

/// A run saves by converting the state in its memory as this asks.
ReshapeRequest saveRequestOf(const RunConfig& config);

} // namespace shardscope
