#pragma once

// These functions plan, start and supervise a run of the user's own command. run_plan.h leads here for such a run.

#include "engine/runs/watch/status.h"

namespace shardscope {

RunPlan planScript(const RunSpec& spec);
Attempt addScriptAttempt(const RunSpec& spec, const RunPlan& plan);
/// Adds the attempt that follows a failed or preempted one, and uses up a restart.
Attempt addRestart(const RunFolder& run, const Attempt& last);

/// Returns the data-parallel degree that the attempt's checkpoint must be reshaped to, if it does not load as it is.
/// `before` is the attempt before it.
std::optional<int> degreeToReshapeTo(const Attempt& attempt, const std::optional<Attempt>& before);

/// Runs the command, and starts it again for as long as it fails and has restarts left.
RunOutcome superviseScript(const RunFolder& run, Attempt attempt);

JoinRunReply joinRun(const JoinRunRequest& request);

} // namespace shardscope
