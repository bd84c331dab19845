#pragma once

#include "app/cli/command.h"

namespace shardscope::cli {

Command verifyCommand();
Command latestCommand();
Command diffCommand();
Command doctorCommand();

} // namespace shardscope::cli
