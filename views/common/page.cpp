#include "views/common/page.h"

#include "views/common/theme.h"

#include <QEvent>

namespace shardscope {

Page::Page(Workspace& workspace, const QString& name, const QString& title)
    : m_workspace(workspace), m_dark(theme().dark) {
    setObjectName(name);
    setWindowTitle(title);
    connect(&selection(), &Selection::changed, this, [this](Selection::Changes changes) {
        m_unseen |= changes;
        if (isVisible())
            catchUp();
    });
}

void Page::catchUp() {
    if (m_unseen)
        refresh(std::exchange(m_unseen, {}));
}

bool Page::event(QEvent* event) {
    if (event->type() == QEvent::Show)
        catchUp();
    if (event->type() == QEvent::StyleChange && std::exchange(m_dark, theme().dark) != theme().dark)
        themeChanged();
    return QWidget::event(event);
}

} // namespace shardscope
