#pragma once

#include "app/cli/command.h"

namespace shardscope::cli {

Command guiCommand();
Command serveCommand();
/// Hidden: `serve` starts it, to run one merge or reshape.
Command jobCommand();

/// Whether a window could open.
bool hasDisplay();

} // namespace shardscope::cli
