#pragma once

// A tensor whose value is the sum or the mean of its stored replicas.

#include "engine/layout/layout.h"

namespace shardscope {

void sumReplicas(Content& content);
void averageReplicas(Content& content);

/// The edit behind `--replicas mean`. Each finding names a tensor and a role whose replicas are to be averaged.
Layout withAveragedReplicas(Layout layout, const std::vector<Finding>& differences);

} // namespace shardscope
