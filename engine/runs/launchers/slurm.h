#pragma once

#include "engine/runs/folder/run_folder.h"

namespace shardscope {

/// Refuses options that sbatch would misread.
std::string slurmScript(const SlurmOptions& options, int ranks, const RunFolder& run);

/// Of the job that we are in; 1 outside any.
int nodesOfSlurmJob();
/// The command that starts `ranks` tasks, up to their program. It waits in the queue, unless we are in a job already.
std::vector<std::string> srunFor(const SlurmOptions& options, int ranks);

/// Keeps the script and the job's number in the attempt's folder.
void submitToSlurm(const RunFolder& run, const Attempt& attempt);

fs::path slurmJobFile(const RunFolder& run, int attempt);
/// Empty if the attempt is no Slurm job of ours.
std::string slurmJobOf(const RunFolder& run, int attempt);

struct QueueEntry {
    /// "PENDING", "RUNNING" and so on; empty once the job has left the queue.
    std::string state;
    /// Why it waits.
    std::string reason;
};
/// Nothing if Slurm cannot be asked. An answer is kept for a few seconds, to spare the controller.
std::optional<QueueEntry> askQueue(const std::string& job);

void cancelSlurmJob(const std::string& job);
void requeueSlurmJob(const std::string& job);

} // namespace shardscope
