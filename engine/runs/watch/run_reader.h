#pragma once

#include "engine/runs/watch/foreign_run.h"
#include "engine/runs/watch/history.h"

namespace shardscope {

/// Follows one of our runs. A script's run also has checkpoints that we did not write, and perhaps scalars.
class RunReader {
public:
    /// A reader that is used once looks only at the newest checkpoints and samples.
    explicit RunReader(const fs::path& folder, bool once = false);
    void update(Task& task);

    RunHistory history;
    CheckpointWatch checkpoints;
    /// A script that is not watched may still write for TensorBoard beside its checkpoints.
    std::optional<ForeignRun> scalars;

private:
    void verifyNewest(std::vector<fs::path> found, Task& task);

    bool m_once;
    fs::path m_folder;
    std::chrono::steady_clock::time_point m_nextSurvey;
};

} // namespace shardscope
