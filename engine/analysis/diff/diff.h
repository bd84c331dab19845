#pragma once

#include "engine/layout/layout.h"
#include "engine/messages/analysis.h"
#include "engine/support/task.h"

namespace shardscope {

/// Both checkpoints must be whole.
DiffReply compareCheckpoints(const Layout& a, const Layout& b, const DiffRequest& request, Task& task);

/// Adds the state that differs to `reply.settings`, or to its notes where the formats or layouts explain it.
void compareSettings(const Layout& a, const Layout& b, bool weightsOnly, DiffReply& reply, Task& task);

} // namespace shardscope
