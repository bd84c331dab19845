#pragma once

#include "engine/checkpoint/layout.h"
#include "engine/service/messages/analysis.h"
#include "engine/support/task.h"

namespace shardscope {

using OpenFunction = std::function<std::shared_ptr<const Layout>(const CheckpointRef&)>;

/// Examines the checkpoints in order of their steps, holding two at a time.
DoctorReply consultDoctor(const DoctorRequest& request, const OpenFunction& open, Task& task);

} // namespace shardscope
