#pragma once

#include "engine/conversion/plan.h"
#include "engine/storage/store.h"

namespace shardscope {

/// Refuses an empty destination.
Location resolvedDestination(const Location& destination);

/// Lists what stands in the way of writing `bytes` there, such as the source itself or a full disk.
std::vector<Finding> destinationObstacles(const Layout& source, const Location& destination, Index bytes, bool force);

/// Replaces the checkpoint in a destination by an output of this step, and leaves all else there.
ReplacementRule replacingCheckpoint(std::optional<Index> step);

/// Lists what replacing the checkpoint in a destination folder would delete, and the output has no successor for.
std::vector<std::string> entriesDeletedBy(const Plan& plan, const Location& destination);

} // namespace shardscope
