#pragma once

#include "app/cli/command.h"

namespace shardscope::cli {

// `completion` and `manual` read `commands` when they run, so they describe themselves too.
Command completionCommand(const std::vector<Command>& commands);
/// The build makes the man page with this hidden command, and `--markdown` prints docs/commands.md.
Command manualCommand(const std::vector<Command>& commands);
/// This hidden command makes the portable archive's content, which the window also copies to a host.
Command portableCopyCommand();

} // namespace shardscope::cli
