#pragma once

#include "app/gui/window/recent_items.h"
#include "views/common/page.h"

class QBoxLayout;

namespace shardscope {

class StartPage : public Page {
public:
    /// Each of `tiles` becomes a large button with the action's icon text and status tip.
    StartPage(Workspace& workspace, RecentItems& recent, const QList<QAction*>& tiles);
    bool available() const override { return false; }

protected:
    void refresh(Selection::Changes) override {}

private:
    void listRecent();

    RecentItems& m_recent;
    QBoxLayout* m_list;
};

} // namespace shardscope
