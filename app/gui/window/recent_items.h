#pragma once

#include <QObject>
#include <QStringList>

namespace shardscope {

/// The checkpoints and runs that were opened last, newest first, kept in the user's settings.
class RecentItems : public QObject {
    Q_OBJECT
public:
    /// A path on another machine has the form "host:path".
    QStringList paths() const;
    void add(const QString& path);
    void forget(const QString& path);
    void clear() { store({}); }

signals:
    void changed();

private:
    void store(const QStringList& paths);
};

} // namespace shardscope
