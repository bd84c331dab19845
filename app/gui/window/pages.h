#pragma once

#include "app/gui/window/recent_items.h"
#include "views/common/page.h"

namespace shardscope {

struct PageSlot {
    Page* page;
    /// A page with keys always has its tab. One without is in the File menu, and has a tab only while it is in use.
    const char* keys = "";
};

/// Returns the pages in the order of their tabs. The window takes ownership.
std::vector<PageSlot> makePages(Workspace& workspace);
/// Each of `tiles` becomes a large button with the action's icon text and status tip.
Page* makeStartPage(Workspace& workspace, RecentItems& recent, const QList<QAction*>& tiles);

} // namespace shardscope
