#pragma once

// These rules judge a run while it trains. docs/watching.md gives their thresholds.

#include "engine/runs/watch/checkpoint_watch.h"
#include "engine/runs/watch/history.h"

namespace shardscope {

/// Lists at most the first hundred of each kind, in no order.
std::vector<Alert> alertsOf(const RunHistory& history);

/// A checkpoint that is not whole gives an alert only once nobody can still be writing it.
std::vector<Alert> alertsOf(const CheckpointWatch& checkpoints, const RunStatus& status);

} // namespace shardscope
