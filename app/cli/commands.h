#pragma once

#include "app/cli/command.h"
#include "engine/messages/runs.h"

namespace shardscope::cli {

Command guiCommand();
Command serveCommand();
Command inspectCommand();
Command mergeCommand();
Command reshapeCommand();
Command editCommand();
Command averageCommand();
Command repairCommand();
Command verifyCommand();
Command latestCommand();
Command diffCommand();
Command doctorCommand();
Command trainCommand();
Command runCommand();
Command statusCommand();
Command runsCommand();
Command logsCommand();
Command layersCommand();
Command saveCommand();
Command stopCommand();
Command demoCommand();
// `completion` and `manual` read `commands` when they run, so they describe themselves too.
Command completionCommand(const std::vector<Command>& commands);
/// The build makes the man page with this hidden command, and `--markdown` prints docs/commands.md.
Command manualCommand(const std::vector<Command>& commands);

// Several commands share the functions below.

/// Launches the run and prints its progress until it ends.
RunStatus trainInForeground(const RunSpec& spec, const RunPlan& plan, bool quiet = false);
void printStatus(const RunStatus& status);
bool hasDisplay();
std::string withBackslashes(std::string_view text, std::string_view special);

} // namespace shardscope::cli
