#pragma once

// All that knows Open MPI's launcher: its command line, its host files and its messages.

#include "engine/runs/folder/run_folder.h"

namespace shardscope {

/// $SHARDSCOPE_WORKER, which may be the user's own program on the training library, or else shardscope-worker.
std::optional<fs::path> findWorker();
std::optional<fs::path> findMpirun();

struct HostSlots {
    std::string host;
    int ranks = 1;
};

/// Lines such as "node1 slots=8", which DeepSpeed and Open MPI share. A host that is named twice adds up.
std::vector<HostSlots> readHostfile(const fs::path& file);

/// Whether all ranks run on this machine.
bool runsLocally(const std::string& hostfile, bool slurm);

struct MpirunJob {
    int ranks = 1;
    /// Empty for this machine alone, or for the nodes of the Slurm job that we are in.
    std::vector<HostSlots> hosts;
    /// Where the host file that mpirun reads is written.
    fs::path folder;
    /// A host that is silent for about half as long is lost.
    double timeoutSeconds = 0;
};

/// The command, up to the program that it starts.
ProcessOptions mpirunFor(const MpirunJob& job);

/// Also writes the host file that mpirun reads, into the attempt's folder.
ProcessOptions prepareMpirun(const RunFolder& run, const Attempt& attempt, const RunConfig& config);

/// What mpirun's output says of why it gave up.
struct MpirunComplaint {
    std::optional<int> killedRank;
    /// "9 (Killed)".
    std::string signal;
    std::string lostHost;
};
MpirunComplaint readComplaint(std::string_view output);

} // namespace shardscope
