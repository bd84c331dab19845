#pragma once

// These make the views of a checkpoint. The window takes ownership of them.

#include "views/common/page.h"

namespace shardscope {

Page* makeStepsPage(Workspace& workspace);
Page* makeShardsPage(Workspace& workspace);
Page* makePartitionsPage(Workspace& workspace);
Page* makeTensorPage(Workspace& workspace);
Page* makeOptimizerPage(Workspace& workspace);
Page* makeComparePage(Workspace& workspace);
Page* makeReshapePage(Workspace& workspace);
Page* makeEditPage(Workspace& workspace);
Page* makeJobsPage(Workspace& workspace);

QWidget* makeSummaryPanel(Workspace& workspace);
QWidget* makeTensorTree(Workspace& workspace);

/// A page that has the summary and the tensor tree beside it.
class CheckpointPage : public Page {
public:
    using Page::Page;
};

} // namespace shardscope
