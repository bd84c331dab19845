#pragma once

// A run can copy its checkpoints to another place, usually an object store, and resume from there. The supervisor does
// both, so the ranks and the user's script only ever see a file system.

#include "engine/runs/folder/run_folder.h"
#include "engine/runs/watch/checkpoint_watch.h"
#include "engine/runs/watch/status.h"
#include "engine/storage/location.h"

#include <set>

namespace shardscope {

/// Returns the place that the spec names, made absolute, or else that of the run's last attempt.
std::string placeForCopies(const RunSpec& spec);

/// Refuses a place that cannot be reached, or in which a run from this step would replace checkpoints. A run that just
/// goes on is not checked, so that it trains while its store is down.
void checkPlaceForCopies(const RunSpec& spec, Index firstStep);

/// Downloads the checkpoint that the attempt resumes, if that is in an object store. Returns false if the user stops
/// the run.
bool fetchResumed(const RunFolder& run, const Attempt& attempt);

/// Copies each whole checkpoint in the background. A copy that fails is tried again, and never ends the run.
class CheckpointCopier {
public:
    /// It does nothing for a run without a place for copies.
    CheckpointCopier(const RunFolder& run, const Attempt& attempt);
    /// Copies what is left, unless the run is killed or requeued. If that fails, so does the run.
    void finish(RunOutcome& outcome);

private:
    void copyNewOnes();
    void copyAll(const fs::path& saves);
    /// Returns false if a copy from further on in training is in the way. Only this supervisor's own are replaced.
    bool copyOne(const CheckpointWatch::Verdict& verdict, const Location& copy);
    void copyMarkers(const fs::path& saves);

    const RunFolder& m_run;
    std::string m_place;
    double m_started;
    Index m_firstStep;
    std::vector<Attempt> m_rollbacks;
    Task m_task;
    CheckpointWatch m_watch;
    std::set<fs::path> m_begun;
    /// These were dealt with as they were at that time of writing.
    std::map<fs::path, double> m_copied;
    std::map<fs::path, double> m_passedOver;
    std::map<fs::path, std::string> m_markers;
    Index m_newestStep = 0;
    CopyStatus m_status;
    std::jthread m_thread;
};

} // namespace shardscope
