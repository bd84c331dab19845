#pragma once

#include "views/common/export.h"
#include "views/common/workspace.h"

#include <QWidget>

namespace shardscope {

/// One view of the window. To add one, derive from this and name it in app/gui/window/pages.cpp.
/// Its actions appear in the Go menu, and work while it is in front.
class Page : public QWidget {
    Q_OBJECT
public:
    /// `name` is for `--view` and Workspace::viewRequested, and becomes the object's name. `title` is for its tab.
    Page(Workspace& workspace, const QString& name, const QString& title);

    /// An available page has a tab under the current selection. Any other can still be requested by name.
    virtual bool available() const { return selection().hasCheckpoint(); }
    /// A loaded page is ready for a screenshot. One that polls says so once its first answer is drawn.
    virtual bool loaded() const { return backend().idle(); }
    /// "Export Picture" saves this widget.
    virtual QWidget* picture() { return this; }
    /// "Export Table" saves this, unless it is empty.
    virtual Table table() const { return {}; }

protected:
    /// Follows the selection. While the page is hidden, changes add up; the first call has them all.
    virtual void refresh(Selection::Changes changes) = 0;
    /// Override this for colours that are not looked up while painting.
    virtual void themeChanged() {}

    Workspace& workspace() const { return m_workspace; }
    Backend& backend() const { return m_workspace.backend(); }
    Selection& selection() const { return m_workspace.selection(); }
    bool event(QEvent* event) override;

private:
    void catchUp();

    Workspace& m_workspace;
    Selection::Changes m_unseen = Selection::Everything;
    bool m_dark;
};

} // namespace shardscope
