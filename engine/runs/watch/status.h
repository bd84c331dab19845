#pragma once

#include "engine/messages/runs.h"
#include "engine/runs/folder/rank_reporter.h"
#include "engine/support/task.h"

namespace shardscope {

inline constexpr std::string_view killedMessage = "killed on request, without saving";

/// How an attempt ended, as its supervisor saw it.
struct RunOutcome {
    int version = runFolderVersion;
    RunState state = RunState::Failed;
    std::string message;
    std::vector<RankStatus> ranks;
    /// Slurm ended the attempt, and may start the Slurm job again.
    bool mayReturn = false;
    /// These are about a script: how its command ended, and whether the supervisor will start it again.
    std::optional<int> exitStatus;
    bool restarts = false;
    SHARDSCOPE_FIELDS(version, state, message, ranks, mayReturn, exitStatus, restarts)
};

std::optional<RunOutcome> readOutcome(const RunFolder& run, int attempt);
void writeOutcome(const RunFolder& run, int attempt, const RunOutcome& outcome);

using Heartbeats = std::vector<std::optional<Heartbeat>>;
Heartbeats readHeartbeats(const RunFolder& run, const Attempt& attempt);
std::vector<RankStatus> rankStatusOf(const Heartbeats& heartbeats);

/// Returns the rank's EndEvent, if it has written one.
std::optional<Event> endOf(const RunFolder& run, int attempt, int rank);
/// Returns the first failure that a rank reports, or else the end that all of them have reached.
std::optional<RunOutcome> outcomeFromEvents(const RunFolder& run, const Attempt& attempt, const Heartbeats& heartbeats);

/// Blames the rank of a watched script that has failed first, or those that are gone from this host without a word.
std::optional<RunOutcome> failureOfScript(const RunFolder& run, const Attempt& attempt, const Heartbeats& heartbeats);

/// If a watched script stands still, this says so in the status, with the ranks that are behind and their stacks.
void describeStall(const RunFolder& run, const Attempt& attempt, const Heartbeats& heartbeats, RunStatus& status);

/// Reads only the ends of the event files. A run whose processes have vanished has failed.
RunStatus briefStatusOf(const RunFolder& run);
/// Also finds the last validation loss and checkpoint, which may lie far back in the files.
RunStatus statusOf(const RunFolder& run);

/// Unlike the request, which rank 0 takes away, the mark that it leaves stays for status to see.
void requestStop(const RunFolder& run, int attempt);
bool isStopping(const RunFolder& run, int attempt);

/// Saves, stops or kills it. With `wait` it returns once that is done, and fails if the run does.
RunStatus steer(const RunFolder& run, RunRequest action, bool wait, Task& task);

/// Judges from the ranks' heartbeats whether a run has stalled, and who holds it up. It reads no clock and no file.
class Watchdog {
public:
    Watchdog(int ranks, double timeoutSeconds);

    /// Returns a failed outcome once the run has stalled. `seconds` have passed since the last call.
    std::optional<RunOutcome> observe(const Heartbeats& heartbeats, double seconds);

private:
    struct Seen {
        Index progress = -1;
        Index beats = -1;
        double silentSeconds = 0;
    };
    RunOutcome blameLaggards(const Heartbeats& heartbeats) const;

    double m_timeout;
    std::vector<Seen> m_seen;
    double m_idleSeconds = 0;
};

/// Makes a failed outcome whose message starts with the ranks and their hosts: "rank 1 on node7 " + `what`.
RunOutcome blame(const Heartbeats& heartbeats, const std::vector<int>& ranks, std::string_view what);

} // namespace shardscope
