#include "app/gui/window/recent_items.h"

#include <QSettings>

namespace shardscope {

QStringList RecentItems::paths() const {
    return QSettings().value("recent").toStringList();
}

void RecentItems::add(const QString& path) {
    QStringList list = paths();
    list.removeAll(path);
    list.prepend(path);
    store(list.mid(0, 9));
}

void RecentItems::forget(const QString& path) {
    QStringList list = paths();
    list.removeAll(path);
    store(list);
}

void RecentItems::store(const QStringList& paths) {
    QSettings().setValue("recent", paths);
    emit changed();
}

} // namespace shardscope
