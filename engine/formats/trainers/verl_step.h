#pragma once

// verl saves a step as a folder with a checkpoint for each role, and its data loader's state. A marker beside the steps
// holds the number of the latest.

#include "engine/formats/common/format.h"

namespace shardscope {

inline constexpr std::string_view verlDataFile = "data.pt";

bool isVerlStep(const Listing& folder);
/// Lists the roles' folders. The actor is listed even if it is missing.
std::vector<std::string> verlRolesIn(const Listing& step);

/// Tells whether `path` named the run folder above the source's step, rather than the step itself.
bool namesVerlRun(const Layout& source, const Location& path);

/// Gives the folder of the output that stands for the source's step, with a final slash. It is empty unless the output
/// is a run folder.
std::string verlStepFolderOf(const TargetBuilder& builder);

/// Adds the marker to a run folder, and says how verl finds the output.
void finishVerlStep(TargetBuilder& builder);

} // namespace shardscope
