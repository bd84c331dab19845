#pragma once

#include "engine/layout/layout.h"
#include "engine/messages/analysis.h"
#include "engine/support/task.h"

namespace shardscope {

/// Everything but the verdict on resuming.
VerifyReply verifyCheckpoint(const Layout& layout, bool deep, Task& task);

/// Whether the job that the request describes can resume, if it describes one. `rules` is JSON text, or empty.
std::optional<ResumeVerdict> judgeResumption(const std::shared_ptr<const Layout>& layout, bool whole,
                                             const VerifyRequest& request);

/// Whether there is more than weights to resume from.
bool holdsOptimizer(const Layout& layout);

} // namespace shardscope
