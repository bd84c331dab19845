#pragma once

#include "app/cli/command.h"

namespace shardscope::cli {

Command guiCommand();
Command serveCommand();
/// `serve` starts this hidden command to run one merge or reshape.
Command jobCommand();

bool hasDisplay();

} // namespace shardscope::cli
