#pragma once

// These rules judge a run while it trains. docs/watching.md gives their thresholds.

#include "engine/runs/watch/checkpoint_watch.h"
#include "engine/runs/watch/history.h"

namespace shardscope {

/// Lists at most the first hundred of each kind, in no order.
std::vector<Alert> alertsOf(const RunHistory& history);

/// Another trainer's run has only its curves to go by. Either may be null.
std::vector<Alert> alertsOf(const Series* loss, const Series* lossScale);

/// A checkpoint that is not whole gives an alert only once nobody can still be writing it.
std::vector<Alert> alertsOf(const CheckpointWatch& checkpoints, const RunStatus& status);

/// A folder of checkpoints has no status. `examined` says that the doctor has read all of the checkpoints.
Verdict verdictOn(const std::optional<RunStatus>& status, const std::vector<Alert>& alerts,
                  const std::vector<RunCheckpoint>& checkpoints, bool examined);

} // namespace shardscope
