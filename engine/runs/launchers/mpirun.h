#pragma once

// Only this file knows Open MPI's launcher: its command line, its host files and its messages.

#include "engine/runs/folder/run_folder.h"

namespace shardscope {

/// Finds $SHARDSCOPE_WORKER, which may be the user's own program on the training library, or else shardscope-worker.
std::optional<fs::path> findWorker();
std::optional<fs::path> findMpirun();

struct HostSlots {
    std::string host;
    int ranks = 1;
};

/// Reads lines such as "node1 slots=8", which DeepSpeed and Open MPI share. A host that is named twice adds up.
std::vector<HostSlots> readHostfile(const fs::path& file);

bool runsLocally(const std::string& hostfile, bool slurm);

struct MpirunLaunch {
    int ranks = 1;
    /// An empty list means this machine alone, or the nodes of the Slurm job that we are in.
    std::vector<HostSlots> hosts;
    /// The host file that mpirun reads is written here.
    fs::path folder;
    /// A host that is silent for about half as long counts as unreachable.
    double timeoutSeconds = 0;
};

/// Returns the command, up to the program that it starts.
ProcessOptions mpirunFor(const MpirunLaunch& launch);

/// Asks the attempt's hosts whether all of them have a GPU driver. Returns nothing if some do not answer.
std::optional<bool> hostsHaveGpus(const std::string& hostfile, int ranks, const fs::path& folder);

/// Also writes the host file that mpirun reads, into the attempt's folder.
ProcessOptions prepareMpirun(const RunFolder& run, const Attempt& attempt, const RunConfig& config);

/// What mpirun's output says of why it gave up.
struct MpirunComplaint {
    std::optional<int> killedRank;
    /// The signal reads like "9 (Killed)".
    std::string signal;
    std::string unreachableHost;
};
MpirunComplaint readComplaint(std::string_view output);

} // namespace shardscope
