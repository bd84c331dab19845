#pragma once

#include "engine/checkpoint/layout.h"
#include "engine/service/messages/analysis.h"
#include "engine/support/task.h"

namespace shardscope {

/// Both must be whole.
DiffReply compareCheckpoints(const Layout& a, const Layout& b, const DiffRequest& request, Task& task);

/// Adds the step and hyperparameters that differ to `reply.settings`, and other state that does to its notes.
void compareSettings(const Layout& a, const Layout& b, DiffReply& reply);

} // namespace shardscope
