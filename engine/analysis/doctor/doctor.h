#pragma once

#include "engine/layout/layout.h"
#include "engine/messages/analysis.h"
#include "engine/support/task.h"

namespace shardscope {

using OpenFunction = std::function<std::shared_ptr<const Layout>(const CheckpointRef&)>;

/// Examines the checkpoints in order of their steps, and holds two at a time.
DoctorReply consultDoctor(const DoctorRequest& request, const OpenFunction& open, Task& task);

} // namespace shardscope
