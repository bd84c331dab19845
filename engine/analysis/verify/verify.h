#pragma once

#include "engine/layout/layout.h"
#include "engine/messages/analysis.h"
#include "engine/support/task.h"

namespace shardscope {

/// Fills in everything but the verdict on resuming.
VerifyReply verifyCheckpoint(const Layout& layout, bool deep, Task& task);

/// Judges whether the run that the request describes can resume, if it describes one.
std::optional<ResumeVerdict> judgeResumption(const std::shared_ptr<const Layout>& layout, bool whole,
                                             const VerifyRequest& request);

bool holdsOptimizer(const Layout& layout);

} // namespace shardscope
