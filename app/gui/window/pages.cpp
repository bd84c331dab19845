#include "app/gui/window/pages.h"

#include "views/console/console.h"
#include "views/health/health.h"
#include "views/inspector/inspector.h"

namespace shardscope {

std::vector<PageSlot> makePages(Workspace& workspace) {
    return {{makeRunsPage(workspace), "Alt+1"},
            {makeRunPage(workspace), "Alt+2"},
            {makeHealthPage(workspace), "Alt+3"},
            {makeTimelinePage(workspace), "Alt+4"},
            {makeCompressionPage(workspace), "Alt+5"},
            {makeShardsPage(workspace), "Ctrl+1"},
            {makePartitionsPage(workspace), "Ctrl+2"},
            {makeTensorPage(workspace), "Ctrl+3"},
            {makeOptimizerPage(workspace), "Ctrl+4"},
            {makeReshapePage(workspace), "Ctrl+5"},
            {makeComparePage(workspace), "Ctrl+6"},
            {makeStepsPage(workspace), "Ctrl+7"},
            {makeEditPage(workspace), "Ctrl+8"},
            {makeJobsPage(workspace), "Ctrl+9"},
            {makeNewRunPage(workspace)},
            {makeNewScriptPage(workspace)}};
}

} // namespace shardscope
