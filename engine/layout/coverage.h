#pragma once

// Every reader's result goes through these checks.

#include "engine/layout/layout.h"

namespace shardscope {

/// Adds a "gap" or "overlap" finding for each content whose pieces do not hold every element exactly once.
void checkCoverage(Layout& layout);

/// Refuses tensors that are out of all proportion to the files, as a view with a stride of 0 can be.
void checkExpansion(const Layout& layout);

/// Gives each finding about a file its rank, and the tensors that the file should hold.
void nameUnreadableTensors(Layout& layout);

} // namespace shardscope
