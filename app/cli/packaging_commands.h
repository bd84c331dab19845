#pragma once

#include "app/cli/command.h"

namespace shardscope::cli {

// The first two read `commands` when they run, so they describe themselves too.
Command completionCommand(const std::vector<Command>& commands);
/// Hidden: the build makes the man page with it, and `--markdown` prints docs/commands.md.
Command manualCommand(const std::vector<Command>& commands);
/// Hidden: makes the portable archive's content, and what the window copies to a host.
Command portableCopyCommand();

} // namespace shardscope::cli
