#pragma once

#include "app/cli/command.h"

namespace shardscope::cli {

Command inspectCommand();
Command mergeCommand();
Command reshapeCommand();
/// This hidden command runs one rank of a `merge` or `reshape`.
Command writeRankCommand();

} // namespace shardscope::cli
