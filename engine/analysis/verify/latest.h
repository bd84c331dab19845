#pragma once

#include "engine/messages/analysis.h"
#include "engine/support/task.h"

namespace shardscope {

/// Newest means the highest step: neither file times, which copying changes, nor the `latest` file are trusted.
LatestReply findLatest(const LatestRequest& request, Task& task);

} // namespace shardscope
