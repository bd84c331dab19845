#pragma once

#include <QStringList>

class QAbstractItemModel;
class QWidget;

namespace shardscope {

/// Rows of cells, the headings first.
using Table = QList<QStringList>;

/// A cell's unformatted value, which sorting and export prefer to its text.
inline constexpr int rawValueRole = Qt::UserRole;

/// All rows, those below others too.
Table tableOf(const QAbstractItemModel& model);
/// RFC 4180. Text that a spreadsheet would run as a formula gets an apostrophe before it.
QByteArray csvOf(const Table& table);

// These throw Error, and leave no half-written file.
void saveTable(const Table& table, const QString& path);
/// PDF if the path ends so, or else PNG.
void savePicture(QWidget& widget, const QString& path);

} // namespace shardscope
