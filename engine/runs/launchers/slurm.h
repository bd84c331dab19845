#pragma once

#include "engine/runs/folder/run_folder.h"

namespace shardscope {

/// Refuses options that sbatch would misread.
std::string slurmScript(const SlurmOptions& options, int ranks, const RunFolder& run);
/// The user's command runs once, on the first node. The Slurm job has a task on each, for `srun` to start.
std::string slurmScriptForCommand(const SlurmOptions& options, bool mayRestart, const RunFolder& run);

/// Returns 1 outside a Slurm job.
int nodesOfSlurmJob();
/// Returns the command that starts `ranks` tasks, up to their program. Outside a Slurm job, it waits in the queue.
std::vector<std::string> srunFor(const SlurmOptions& options, int ranks);

/// Keeps the script and the Slurm job's number in the attempt's folder.
void submitToSlurm(const RunFolder& run, const Attempt& attempt);

struct SlurmJob {
    std::string id;
    /// sbatch names the cluster only where it was told to choose one, as by SLURM_CLUSTERS.
    std::string cluster;
};

void recordSlurmJob(const RunFolder& run, int attempt, const SlurmJob& job);
/// The id is empty if the attempt is no Slurm job of ours.
SlurmJob slurmJobOf(const RunFolder& run, int attempt);

struct QueueEntry {
    /// The state is "PENDING", "RUNNING" and so on, or empty once the Slurm job has left the queue.
    std::string state;
    std::string reason;
};
/// Returns nothing if Slurm cannot be asked. An answer is kept for a few seconds, to spare the controller.
std::optional<QueueEntry> askQueue(const SlurmJob& job);

void cancelSlurmJob(const SlurmJob& job);
void requeueSlurmJob(const SlurmJob& job);

} // namespace shardscope
