#pragma once

#include "app/cli/command.h"
#include "engine/messages/runs.h"

namespace shardscope::cli {

Command trainCommand();
Command statusCommand();
Command saveCommand();
Command stopCommand();
/// This hidden command is the process that stays with a detached run.
Command superviseCommand();
Command demoCommand();

/// Launches the run and prints its progress until it ends.
RunStatus trainInForeground(const RunSpec& spec, const RunPlan& plan, bool quiet = false);
void printStatus(const RunStatus& status);

} // namespace shardscope::cli
