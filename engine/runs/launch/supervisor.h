#pragma once

#include "engine/runs/watch/status.h"

#include <functional>

namespace shardscope {

/// Runs the attempt's ranks to their end, leaves none behind, and writes the outcome. Meanwhile SIGINT, SIGTERM, SIGHUP
/// and SIGUSR1 save and stop the run, and a second SIGINT kills it. `onTick` is called several times a second.
RunOutcome supervise(const RunFolder& run, const Attempt& attempt, const std::function<void()>& onTick = {});

/// Runs the last attempt for `shardscope supervise`. In a Slurm job that was requeued it adds an attempt that resumes,
/// and near the time limit it saves and requeues.
RunOutcome superviseDetached(const RunFolder& run);

} // namespace shardscope
