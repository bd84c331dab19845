#pragma once

#include "engine/layout/layout.h"
#include "engine/messages/analysis.h"
#include "engine/support/task.h"
#include "kernels/statistics.h"

namespace shardscope {

inline constexpr int maxHistogramBins = 4096;

Summary summaryOf(const kernels::Tally& tally);

/// Reads each role once. A quantity that damage has made unreadable gets an error instead of figures. `baseline` is the
/// checkpoint to subtract, or null.
StatisticsReply computeStatistics(const Layout& layout, const Layout* baseline, const StatisticsRequest& request,
                                  Task& task);

} // namespace shardscope
