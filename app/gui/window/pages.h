#pragma once

#include "app/gui/window/recent_items.h"
#include "views/common/page.h"

namespace shardscope {

/// Returns the pages in the order of their tabs. The window takes ownership.
std::vector<Page*> makePages(Workspace& workspace);
/// Each of `tiles` becomes a large button with the action's icon text and status tip.
Page* makeStartPage(Workspace& workspace, RecentItems& recent, const QList<QAction*>& tiles);

} // namespace shardscope
