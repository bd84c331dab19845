#include "app/gui/pages.h"

#include "views/inspector/inspector.h"

namespace shardscope {

std::vector<Page*> makePages(Workspace& workspace) {
    // The start page and the File menu ask for the page named "new_run".
    return {
        makeShardsPage(workspace),    makePartitionsPage(workspace), makeTensorPage(workspace),
        makeOptimizerPage(workspace), makeReshapePage(workspace),    makeComparePage(workspace),
        makeStepsPage(workspace),     makeJobsPage(workspace),
    };
}

} // namespace shardscope
