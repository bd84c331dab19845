#pragma once

#include "engine/layout/layout.h"
#include "engine/messages/checkpoint.h"
#include "engine/messages/run_config.h"

namespace shardscope {

/// Lays out the checkpoint that a run would save, with the writer that would save it. Its files do not exist, so it can
/// be drawn but not read.
Layout plannedLayout(const PlannedRun& run, const std::string& title);

/// A run saves by converting the state in its memory as this asks.
ReshapeRequest saveRequestOf(const RunConfig& config);

} // namespace shardscope
