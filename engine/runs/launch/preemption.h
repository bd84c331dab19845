#pragma once

// Slurm preempts with SIGTERM to the tasks of each step. On every node but the first, that task is Open MPI's daemon,
// which would kill its ranks at once. So the task is a process of ours, which has the run save and stop.

#include "engine/runs/folder/run_folder.h"
#include "engine/support/process.h"

namespace shardscope {

/// Has this mpirun start its daemons through runMpiDaemon(), if it is in a Slurm job of several nodes.
ProcessOptions guardingDaemons(ProcessOptions mpirun, const RunFolder& run);

/// Runs the daemon, and returns its exit status. This is the hidden command `mpi-daemon`.
int runMpiDaemon(const std::vector<std::string>& words);

/// Tells whether Slurm has signalled this supervisor, or a daemon of the attempt.
bool wasSignalled(const RunFolder& run, int attempt);

} // namespace shardscope
