#pragma once

#include <QStringList>

class QAbstractItemModel;
class QWidget;

namespace shardscope {

/// Rows of cells, of which the first has the headings.
using Table = QList<QStringList>;

/// This role holds a cell's unformatted value, which sorting and export prefer to its text.
inline constexpr int rawValueRole = Qt::UserRole;

/// Includes all rows, also those below others.
Table tableOf(const QAbstractItemModel& model);
/// Follows RFC 4180. Text that a spreadsheet would run as a formula gets an apostrophe before it.
QByteArray csvOf(const Table& table);

// These throw Error, and leave no half-written file.
void saveTable(const Table& table, const QString& path);
/// Writes vectors if the path ends in ".pdf" or ".svg", and otherwise a PNG.
void savePicture(QWidget& widget, const QString& path);
/// While this holds, a widget that usually shows a buffer of pixels must draw its lines and text anew.
bool isDrawingVectors();

} // namespace shardscope
