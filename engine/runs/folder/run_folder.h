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
    /// From 1.
    int number = 1;
    int ranks = 1;
    DeviceChoice device = DeviceChoice::Cpu;
    /// Save and stop after this step. It is below the config's `steps`.
    std::optional<Index> until;
    /// The absolute path of the checkpoint to load; empty to start at step 0.
    std::string resume;
    Index resumeStep = 0;
    /// Seconds since 1970.
    double started = 0;
    /// As the user wrote it, merged, with absolute paths.
    Json config;
    /// The warnings and notes of the check before launch.
    std::vector<Finding> findings;
    /// The absolute path of Open MPI's list of hosts; empty for this machine, or those of a Slurm job.
    std::string hostfile;
    std::optional<SlurmOptions> slurm;
    SHARDSCOPE_FIELDS(version, number, ranks, device, until, resume, resumeStep, started, config, findings, hostfile,
                      slurm)
};

/// The typed config that the attempt's ranks run with.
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

    /// 0 if this is no run.
    int attemptCount() const;
    Attempt attempt(int number) const;
    /// Nothing until its ranks are about to be launched.
    std::optional<ProcessId> supervisor(int attempt) const;
    /// What a worker runs. Refuses a folder that is no run.
    Attempt lastAttempt() const;
    /// Creates the folder if need be. Of two launches with the same number, one is refused.
    void addAttempt(const Attempt& attempt) const;

    void request(int attempt, RunRequest request) const;
    /// Whether it was pending, which it then no longer is. Rank 0 asks between steps and tells the others.
    bool takeRequest(int attempt, RunRequest request) const;

private:
    fs::path m_path;
};

} // namespace shardscope
