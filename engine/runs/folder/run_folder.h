#pragma once

// A run is a folder:
//   config.json                      the merged config of the newest attempt, with absolute paths
//   checkpoints/                     a DeepSpeed save folder
//   copies.json                      how copying the checkpoints to another place stands
//   model-STEP/                      the merged model, once a run that fine-tunes has finished
//   attempts/*-tokens.bin            a text, as the last attempt's tokenizer read it
//   attempts/N/attempt.json          what was launched; each resume is a new attempt
//   attempts/N/rank-R.jsonl          a rank's events
//   attempts/N/rank-R.pulse          where that rank is now
//   attempts/N/{save,stop,kill}.request
//   attempts/N/preempted             Slurm has signalled another node
//   attempts/N/output.log            what mpirun and the ranks printed
//   attempts/N/supervisor.json       who watches the ranks
//   attempts/N/outcome.json          how it ended
//   attempts/N/superseded/           checkpoints of later steps than the one that this attempt resumed
//   attempts/N/fetched/              the checkpoint to resume, if that is in an object store
//   attempts/N/diverged/             its last checkpoint, if that gave no finite loss
// A run of the user's script has no config.json, and these besides:
//   attempts/N/commands              what is executed, which only its owner can read
//   attempts/N/command.json          the command's process
//   attempts/N/watched.json          what the script has told about itself
//   attempts/N/rank-R.layers.jsonl   a rank's samples of its layers
//   attempts/N/rank-R.anomalies.jsonl
//   attempts/N/rank-R.log            what the rank printed
//   attempts/N/rank-R.stack          its Python stack, when it last stood still
//   attempts/N/declined              why the ranks did not take a request
//   attempts/N/resharded/            the checkpoint to resume, for this attempt's number of ranks

#include "engine/messages/runs.h"
#include "engine/support/process.h"

namespace shardscope {

inline constexpr int runFolderVersion = 1;

/// The part of an attempt that is about the user's script.
struct ScriptAttempt {
    /// This shows the command without what looks like a secret. It is empty if something else launched the script.
    std::string command;
    /// This is the absolute path of the folder that the user named for checkpoints, if any.
    std::string checkpoints;
    /// The user said that the command starts this many ranks.
    std::optional<int> givenRanks;
    /// The attempt's `ranks` are known from the user or the command line, and are no mere placeholder.
    bool knowsRanks = false;
    int restarts = 0;
    int restartsUsed = 0;
    /// The user chose the checkpoint to resume, and so abandoned all that had been saved after it.
    bool wentBack = false;
    SHARDSCOPE_FIELDS(command, checkpoints, givenRanks, knowsRanks, restarts, restartsUsed, wentBack)
};

/// What an attempt executes. It may hold secrets, so it is kept apart from all that is shown.
struct AttemptCommands {
    std::string onAlert;
    std::string folder;
    std::vector<std::string> words;
};

struct Attempt {
    int version = runFolderVersion;
    /// Attempts count from 1.
    int number = 1;
    int ranks = 1;
    DeviceChoice device = DeviceChoice::Cpu;
    /// The run saves and stops after this step, which is below the config's `steps`.
    std::optional<Index> until;
    /// This is the absolute path, or the URL, of the checkpoint to load. Without one, the run starts at step 0.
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
    std::optional<ScriptAttempt> script;
    /// Each checkpoint is copied to this absolute path or URL, if it is given.
    std::string copyTo;
    SHARDSCOPE_FIELDS(version, number, ranks, device, until, resume, resumeStep, started, config, findings, hostfile,
                      slurm, script, copyTo)

    /// This comes from watched.json, and has already replaced `ranks`, `device` and `config`.
    std::optional<WatchedScript> watched;
};

struct CopyStatus {
    int version = runFolderVersion;
    /// This is the path or URL of the newest copy.
    std::string newest;
    /// It is empty unless the last try failed.
    std::string problem;
    SHARDSCOPE_FIELDS(version, newest, problem)
    bool operator==(const CopyStatus&) const = default;
};

RunConfig configOf(const Attempt& attempt);

/// Starts the run in `folder` again as its last attempt was started.
RunSpec specToResume(const fs::path& folder, const Attempt& last);

class RunFolder {
public:
    /// Touches no file.
    explicit RunFolder(const fs::path& path);

    /// Returns the folder below which the attempt's checkpoints lie: the user's choice, or else the script's.
    fs::path checkpointsOf(const Attempt& attempt) const;
    const fs::path& path() const { return m_path; }
    fs::path configFile() const { return m_path / "config.json"; }
    fs::path checkpoints() const { return m_path / "checkpoints"; }
    fs::path attemptFolder(int attempt) const { return m_path / "attempts" / std::to_string(attempt); }
    fs::path eventFile(int attempt, int rank) const;
    fs::path heartbeatFile(int attempt, int rank) const;
    /// The ending is one of those listed above, such as "layers.jsonl".
    fs::path rankFile(int attempt, int rank, std::string_view ending) const;
    fs::path watchedFile(int attempt) const { return attemptFolder(attempt) / "watched.json"; }
    fs::path commandProcessFile(int attempt) const { return attemptFolder(attempt) / "command.json"; }
    fs::path outputFile(int attempt) const { return attemptFolder(attempt) / "output.log"; }
    fs::path supervisorFile(int attempt) const { return attemptFolder(attempt) / "supervisor.json"; }
    fs::path outcomeFile(int attempt) const { return attemptFolder(attempt) / "outcome.json"; }
    fs::path fetchedFolder(int attempt) const { return attemptFolder(attempt) / "fetched"; }
    /// Returns where the checkpoint that the attempt resumes lies on a file system, or nothing.
    fs::path checkpointToLoad(const Attempt& attempt) const;
    fs::path copyStatusFile() const { return m_path / "copies.json"; }
    CopyStatus copyStatus() const;
    fs::path requestFile(int attempt, RunRequest request) const;

    /// Returns 0 if the folder is no run.
    int attemptCount() const;
    Attempt attempt(int number) const;
    /// Returns nothing until the attempt's ranks are about to be launched.
    std::optional<ProcessId> supervisor(int attempt) const;
    /// A worker runs the last attempt. Refuses a folder that is no run.
    Attempt lastAttempt() const;
    /// Creates the folder if need be. Of two launches with the same number, one is refused.
    void addAttempt(const Attempt& attempt, const AttemptCommands& commands = {}) const;
    /// Returns none unless this user gave them for this very folder, so a run from elsewhere executes nothing.
    AttemptCommands commandsOf(int attempt) const;
    /// Returns nothing until `run` has started the attempt's command.
    std::optional<ProcessId> commandProcess(int attempt) const;

    void request(int attempt, RunRequest request) const;
    /// Removes the request, and tells whether it was pending. Rank 0 asks between steps and tells the others.
    bool takeRequest(int attempt, RunRequest request) const;

private:
    fs::path m_path;
};

} // namespace shardscope
