#pragma once

#include "engine/runs/folder/run_folder.h"

#include <condition_variable>
#include <mutex>
#include <thread>

namespace shardscope {

/// Where a rank is. It stays on disk when the rank is killed, so that the supervisor can say what each was doing.
struct Heartbeat {
    ProcessId process;
    /// The rank is working on this step.
    Index step = 0;
    /// The phase is "start", "load", "forward", "backward", "step", "validate", "save", or "end" after its EndEvent.
    std::string phase = "start";
    /// These give the last collective that it entered, how many it has entered, and whether it is still in that one.
    std::string collective;
    Index collectives = 0;
    bool inCollective = false;
    /// Counts every change of the above.
    Index progress = 0;
    /// Counts seconds for as long as the process is scheduled at all.
    Index beats = 0;
    /// A watched script has made no progress for `idle` seconds, and takes more than `patience` for a stall. It also
    /// has the phase "data", and counts `progress` from the start of each step.
    double idle = 0;
    double patience = 0;
    SHARDSCOPE_FIELDS(process, step, phase, collective, collectives, inCollective, progress, beats, idle, patience)
};

/// Returns nothing before the rank has started.
std::optional<Heartbeat> readHeartbeat(const fs::path& file);

/// A worker's side of the run folder: its events and its heartbeat. Any thread may call any method.
/// Make it first thing, even before MPI_Init if the rank is known, so that a hang there is seen too.
/// If the supervisor dies, it asks the run to save and stop, as nobody would notice a stall any more.
class RankReporter {
public:
    RankReporter(const RunFolder& run, int attempt, int rank);

    /// The event is in the file when this returns.
    void record(EventBody body);
    /// A long phase, such as a save, may be entered again to show that it is alive.
    void enter(std::string_view phase, Index step);
    /// Call this when a collective starts, with a name such as "reduce_scatter".
    void beginCollective(std::string_view name);
    void endCollective();

private:
    template <class Change>
    void update(Change change);
    void writeHeartbeat();
    void beat();

    RunFolder m_run;
    int m_attempt;
    std::optional<ProcessId> m_supervisor;
    FileHandle m_events;
    Index m_eventBytes;
    FileHandle m_heartbeatFile;
    Heartbeat m_heartbeat;
    std::mutex m_mutex;
    std::jthread m_heart;
};

} // namespace shardscope
