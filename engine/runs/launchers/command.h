#pragma once

// Only this file knows the command lines of the launchers that users start their scripts with.

#include "engine/support/finding.h"

namespace shardscope {

/// Returns the number of ranks if the words of torchrun, deepspeed, accelerate, mpirun or srun show it. A launcher
/// that starts one rank for each GPU finds `gpus` of them, or 0 if that is not known.
std::optional<int> ranksOfCommand(const std::vector<std::string>& words, int gpus);
/// Counts the NVIDIA GPUs that a command started here would see.
int visibleGpuCount();

/// Tells whether the command starts ranks on its own node only, and so needs `srun` in front to reach others.
bool staysOnItsNode(const std::vector<std::string>& words);

/// Returns the command as a shell would take it, with stars for whatever is named like a token, key or password.
std::string shownCommand(const std::vector<std::string>& words);

} // namespace shardscope
