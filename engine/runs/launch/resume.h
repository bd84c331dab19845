#pragma once

#include "engine/runs/folder/run_folder.h"

namespace shardscope {

struct ResumePoint {
    /// The path is empty if the run has saved nothing, and starts again.
    fs::path path;
    Index step = 0;
};

/// Finds the checkpoint at `asked`, or else the newest that is whole and finite: of those in `asked`, or of the run's
/// own. Refuses one that does not fit the config's model.
ResumePoint findResumePoint(const RunFolder& run, const fs::path& asked, const RunConfig& config,
                            std::vector<Finding>& findings);

void noteConfigChanges(const Json& before, const Json& after, std::vector<Finding>& findings);

/// Checkpoints of the steps that the attempt will repeat belong to another history. They move into its folder, so that
/// they are neither replaced nor taken for the newest. `latest` then names the newest that is left.
void setAsideLaterCheckpoints(const RunFolder& run, const Attempt& attempt);

} // namespace shardscope
