#pragma once

#include "engine/messages/runs.h"

namespace shardscope {

/// Finds all that would stop or spoil the run, and writes nothing.
RunPlan planRun(const RunSpec& spec);

/// Refuses a plan that is not ready. Otherwise the run's folder has a new attempt, which waits for its supervisor.
Attempt addAttempt(const RunSpec& spec, const RunPlan& plan);

/// Hands the attempt to a supervisor that outlives this process: a Slurm job, or a process here.
void launchDetached(const RunFolder& run, const Attempt& attempt);

} // namespace shardscope
