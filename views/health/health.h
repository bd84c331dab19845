#pragma once

// These pages say how runs are doing, and lead from a curve to its cause.

#include "views/common/page.h"

namespace shardscope {

Page* makeRunsPage(Workspace& workspace);
Page* makeHealthPage(Workspace& workspace);
Page* makeTimelinePage(Workspace& workspace);

/// Stands over a checkpoint that the Health view has led to, and offers to fix it or to resume from before it.
QWidget* makeLeadBanner(Workspace& workspace);

} // namespace shardscope
