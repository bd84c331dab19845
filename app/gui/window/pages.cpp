#include "app/gui/window/pages.h"

#include "views/console/console.h"
#include "views/inspector/inspector.h"

namespace shardscope {

std::vector<Page*> makePages(Workspace& workspace) {
    // The start page and the File menu ask for the page named "new_run".
    return {
        makeRunPage(workspace),         makeShardsPage(workspace),    makePartitionsPage(workspace),
        makeTensorPage(workspace),      makeOptimizerPage(workspace), makeReshapePage(workspace),
        makeCompressionPage(workspace), makeComparePage(workspace),   makeStepsPage(workspace),
        makeEditPage(workspace),        makeJobsPage(workspace),      makeNewRunPage(workspace),
        makeNewScriptPage(workspace),
    };
}

} // namespace shardscope
