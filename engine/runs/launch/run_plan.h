#pragma once

#include "engine/messages/runs.h"
#include "engine/runs/watch/status.h"

#include <functional>

namespace shardscope {

/// Finds all that would stop or spoil the run, and writes nothing.
RunPlan planRun(const RunSpec& spec);

/// Refuses a plan that is not ready. Otherwise the run's folder has a new attempt, which waits for its supervisor.
Attempt addAttempt(const RunSpec& spec, const RunPlan& plan);

/// Hands the attempt to a supervisor that outlives this process: a Slurm job, or a process here.
void launchDetached(const RunFolder& run, const Attempt& attempt);

/// Runs the attempt's ranks to their end, leaves none behind, and writes the outcome. Meanwhile SIGINT, SIGTERM, SIGHUP
/// and SIGUSR1 save and stop the run, and a second SIGINT kills it. `onTick` is called several times a second, except
/// for a script, which may also go on to further attempts.
RunOutcome supervise(const RunFolder& run, const Attempt& attempt, const std::function<void()>& onTick = {});

/// Runs the last attempt for `shardscope supervise`. In a Slurm job that was requeued it adds an attempt that resumes,
/// and near the time limit it saves and requeues.
RunOutcome superviseDetached(const RunFolder& run);

} // namespace shardscope
