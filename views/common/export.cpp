#include "views/common/export.h"

#include "engine/support/file.h"

#include <QAbstractItemModel>
#include <QBuffer>
#include <QPainter>
#include <QPdfWriter>
#include <QScopedValueRollback>
#include <QSvgGenerator>
#include <QWidget>

namespace shardscope {
namespace {

bool drawingVectors = false;

void appendRows(const QAbstractItemModel& model, const QModelIndex& parent, Table& table) {
    for (int row = 0; row < model.rowCount(parent); ++row) {
        QStringList cells;
        for (int column = 0; column < model.columnCount(parent); ++column) {
            const QModelIndex cell = model.index(row, column, parent);
            const QVariant raw = cell.data(rawValueRole);
            cells << (raw.isValid() ? raw : cell.data()).toString();
        }
        table << cells;
        appendRows(model, model.index(row, 0, parent), table);
    }
}

QString csvCell(QString text) {
    bool isNumber = false;
    text.toDouble(&isNumber);
    if (!isNumber && !text.isEmpty() && QStringView(u"=+-@\t\r").contains(text[0]))
        text.prepend('\'');
    if (text.contains(',') || text.contains('"') || text.contains('\n') || text.contains('\r'))
        return '"' + text.replace('"', "\"\"") + '"';
    return text;
}

void drawVectors(QWidget& widget, QPaintDevice& device) {
    const QScopedValueRollback drawing(drawingVectors, true);
    QPainter painter(&device);
    widget.render(&painter);
}

void drawSvg(QWidget& widget, QIODevice& device) {
    QSvgGenerator generator;
    generator.setOutputDevice(&device);
    generator.setResolution(96);
    generator.setSize(widget.size());
    generator.setViewBox(widget.rect());
    generator.setTitle("Shardscope");
    generator.setDescription({});
    drawVectors(widget, generator);
}

void drawPdf(QWidget& widget, QIODevice& device) {
    QPdfWriter writer(&device);
    writer.setCreator("Shardscope");
    writer.setResolution(96);
    writer.setPageSize(QPageSize(QSizeF(widget.size()) * 72 / 96, QPageSize::Point, {}, QPageSize::ExactMatch));
    writer.setPageMargins({});
    drawVectors(widget, writer);
}

} // namespace

Table tableOf(const QAbstractItemModel& model) {
    Table table(1);
    for (int column = 0; column < model.columnCount(); ++column)
        table[0] << model.headerData(column, Qt::Horizontal).toString();
    appendRows(model, {}, table);
    return table;
}

QByteArray csvOf(const Table& table) {
    QByteArray text;
    for (QStringList cells : table) {
        for (QString& cell : cells)
            cell = csvCell(cell);
        text += cells.join(',').toUtf8() + "\r\n";
    }
    return text;
}

void saveTable(const Table& table, const QString& path) {
    replaceFile(path.toStdString(), csvOf(table).toStdString());
}

bool isDrawingVectors() {
    return drawingVectors;
}

void savePicture(QWidget& widget, const QString& path) {
    QBuffer buffer;
    buffer.open(QIODevice::WriteOnly);
    if (path.endsWith(".pdf", Qt::CaseInsensitive))
        drawPdf(widget, buffer);
    else if (path.endsWith(".svg", Qt::CaseInsensitive))
        drawSvg(widget, buffer);
    else if (!widget.grab().save(&buffer, "PNG"))
        fail("cannot make a picture for {}", path.toStdString());
    replaceFile(path.toStdString(), buffer.data().toStdString());
}

} // namespace shardscope
