#pragma once

// verl saves a step as a folder with a checkpoint for each role, and its data loader's state. A marker beside the steps
// holds the number of the latest.

#include "engine/formats/common/format.h"

namespace shardscope {

bool isVerlStep(const Listing& folder);
/// Lists the roles' folders. The actor is listed even if it is missing.
std::vector<std::string> verlRolesIn(const Listing& step);
/// Reports what verl needs to resume the step, and does not find.
void readVerlStep(LayoutBuilder& builder, const Listing& step);

/// Tells whether the output is a step of verl, as the source is.
bool writesVerlStep(const Layout& source, std::string_view format);
/// Moves the files of the role into its folder, and says how verl finds the output. If the source was named by its run
/// folder, the output becomes a run folder too.
void arrangeAsVerlStep(TargetBuilder& builder);

} // namespace shardscope
