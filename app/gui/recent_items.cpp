#include "app/gui/recent_items.h"

#include <QSettings>

namespace shardscope {

RecentItems::RecentItems(const QString& host) : m_key("recent/" + host) {}

QStringList RecentItems::paths() const {
    return QSettings().value(m_key).toStringList();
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
    QSettings().setValue(m_key, paths);
    emit changed();
}

} // namespace shardscope
