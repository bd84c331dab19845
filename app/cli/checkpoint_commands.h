#pragma once

#include "app/cli/command.h"

namespace shardscope::cli {

Command inspectCommand();
Command mergeCommand();
Command reshapeCommand();

} // namespace shardscope::cli
