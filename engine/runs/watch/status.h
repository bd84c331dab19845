#pragma once

#include "engine/messages/runs.h"
#include "engine/runs/folder/rank_reporter.h"
#include "engine/support/task.h"

namespace shardscope {

/// How an attempt ended, as its supervisor saw it.
struct RunOutcome {
    int version = runFolderVersion;
    RunState state = RunState::Failed;
    std::string message;
    std::vector<RankStatus> ranks;
    /// Slurm ended it, and may start the job again.
    bool mayReturn = false;
    SHARDSCOPE_FIELDS(version, state, message, ranks, mayReturn)
};

void writeOutcome(const RunFolder& run, int attempt, const RunOutcome& outcome);

/// One for each rank.
using Heartbeats = std::vector<std::optional<Heartbeat>>;
Heartbeats readHeartbeats(const RunFolder& run, const Attempt& attempt);
std::vector<RankStatus> rankStatusOf(const Heartbeats& heartbeats);

/// A rank's last word, an EndEvent.
std::optional<Event> endOf(const RunFolder& run, int attempt, int rank);
/// What the ranks themselves say: the first failure, or else the end that all of them have reached.
std::optional<RunOutcome> outcomeFromEvents(const RunFolder& run, const Attempt& attempt, const Heartbeats& heartbeats);

/// Reads only the ends of the event files. A run whose processes have vanished has failed.
RunStatus briefStatusOf(const RunFolder& run);
/// With the last validation loss and checkpoint too, which may lie far back in the files.
RunStatus statusOf(const RunFolder& run);

/// Unlike the request, which rank 0 takes away, the mark that it leaves stays for status to see.
void requestStop(const RunFolder& run, int attempt);

/// Saves, stops or kills it. With `wait` it returns once that is done, and fails if the run does.
RunStatus steer(const RunFolder& run, RunRequest action, bool wait, Task& task);

} // namespace shardscope
