#pragma once

// A run is a folder:
//   config.json                      the merged config of the newest attempt, with absolute paths
//   checkpoints/                     a DeepSpeed save folder
//   attempts/N/attempt.json          what was launched; each resume is a new attempt
//   attempts/N/rank-R.jsonl          a rank's events
//   attempts/N/rank-R.pulse          where that rank is now
//   attempts/N/{save,stop,kill}.request
//   attempts/N/output.log            what mpirun and the ranks printed
//   attempts/N/supervisor.json       who watches the ranks
//   attempts/N/outcome.json          how it ended
//   attempts/N/superseded/           checkpoints of later steps than the one that this attempt resumed
//   attempts/N/diverged/             its last checkpoint, if that gave no finite loss

#include "engine/messages/runs.h"
#include "engine/support/process.h"

namespace shardscope {

inline constexpr int runFolderVersion = 1;

struct Attempt {
    int version = runFolderVersion;
    /// Attempts count from 1.
    int number = 1;
    int ranks = 1;
    DeviceChoice device = DeviceChoice::Cpu;
    /// The run saves and stops after this step, which is below the config's `steps`.
    std::optional<Index> until;
    /// This is the absolute path of the checkpoint to load. Without one, the run starts at step 0.
    std::string resume;
    Index resumeStep = 0;
    /// The time counts seconds since 1970.
    double started = 0;
    /// The config is as the user wrote it, but merged and with absolute paths.
    Json config;
    /// These warnings and notes come from the check before launch.
    std::vector<Finding> findings;
    /// This is the absolute path of Open MPI's list of hosts. It is empty for this machine, or in a Slurm job.
    std::string hostfile;
    std::optional<SlurmOptions> slurm;
    SHARDSCOPE_FIELDS(version, number, ranks, device, until, resume, resumeStep, started, config, findings, hostfile,
                      slurm)
};

RunConfig configOf(const Attempt& attempt);

/// Starts the run in `folder` again as its last attempt was started.
RunSpec specToResume(const fs::path& folder, const Attempt& last);

class RunFolder {
public:
    /// Touches no file.
    explicit RunFolder(const fs::path& path);

    const fs::path& path() const { return m_path; }
    fs::path configFile() const { return m_path / "config.json"; }
    fs::path checkpoints() const { return m_path / "checkpoints"; }
    fs::path attemptFolder(int attempt) const { return m_path / "attempts" / std::to_string(attempt); }
    fs::path eventFile(int attempt, int rank) const;
    fs::path heartbeatFile(int attempt, int rank) const;
    fs::path outputFile(int attempt) const { return attemptFolder(attempt) / "output.log"; }
    fs::path supervisorFile(int attempt) const { return attemptFolder(attempt) / "supervisor.json"; }
    fs::path outcomeFile(int attempt) const { return attemptFolder(attempt) / "outcome.json"; }
    fs::path requestFile(int attempt, RunRequest request) const;

    /// Returns 0 if the folder is no run.
    int attemptCount() const;
    Attempt attempt(int number) const;
    /// Returns nothing until the attempt's ranks are about to be launched.
    std::optional<ProcessId> supervisor(int attempt) const;
    /// A worker runs the last attempt. Refuses a folder that is no run.
    Attempt lastAttempt() const;
    /// Creates the folder if need be. Of two launches with the same number, one is refused.
    void addAttempt(const Attempt& attempt) const;

    void request(int attempt, RunRequest request) const;
    /// Removes the request, and tells whether it was pending. Rank 0 asks between steps and tells the others.
    bool takeRequest(int attempt, RunRequest request) const;

private:
    fs::path m_path;
};

} // namespace shardscope
