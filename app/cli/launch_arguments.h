#pragma once

// `train` and `run` share these options, and the way in which they report.

#include "app/cli/command.h"
#include "engine/runs/folder/run_folder.h"

namespace shardscope::cli {

struct LaunchArguments {
    RunSpec spec;
    bool detach = false;
    bool dryRun = false;
    bool json = false;

    /// Appends the options for alerts and for Slurm.
    std::vector<Option> withSharedOptions(std::vector<Option> options);
    RunSpec specWithSlurm() const;

private:
    bool m_useSlurm = false;
    SlurmOptions m_slurm;
    std::optional<int> m_nodes;
    std::optional<int> m_gpus;
    std::optional<int> m_cpus;
};

/// Prints the findings that do not stop a launch, on standard error.
void printNotices(const std::vector<Finding>& findings);
/// Prints the end of a dry run. `follows` says that something stands above it.
void printScriptAndFindings(const RunPlan& plan, bool follows);
/// Follows the run through the queue and every requeue. Ctrl-C leaves the Slurm job running.
void followSlurmJob(const RunFolder& run, bool quiet);
/// Prints the run's status, and fails if the run has.
int reportEnd(const RunFolder& run, bool json);

} // namespace shardscope::cli
