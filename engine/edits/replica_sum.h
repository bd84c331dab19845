#pragma once

#include "engine/layout/layout.h"

namespace shardscope {

void sumReplicas(Content& content);
void averageReplicas(Content& content);

/// Implements `--replicas mean`. Each finding names a tensor and a role whose replicas are to be averaged.
Layout withAveragedReplicas(Layout layout, const std::vector<Finding>& differences);

} // namespace shardscope
