#pragma once

#include "views/common/export.h"
#include "views/common/widgets.h"

#include <QTreeView>

namespace shardscope {

struct Cell {
    QString text;
    /// If this is set, the cell sorts and exports as it, instead of its text.
    QVariant raw = {};
    /// A bar of this length, from 0 to 1, is drawn behind the text.
    std::optional<double> bar = {};
    std::optional<Tone> tone = {};
    QColor swatch = {};
    /// The cell has a box to tick. A click on its row or the space bar calls `onPicked`.
    std::optional<bool> ticked = {};
};

// These cells are blank without a value.
Cell countCell(std::optional<Index> count);
Cell bytesCell(std::optional<Index> bytes);
/// With `largest`, the cell has a bar of its share of that.
Cell numberCell(std::optional<double> value, double largest = 0);

struct Column {
    enum Alignment { Left, Right };
    QString title;
    /// The width is in pixels, and columns of width 0 share the spare room.
    int width;
    Alignment alignment;
    std::function<Cell(int row)> cell;
    QString help = {};
};

/// A sortable table that asks for cells as it needs them, so rows cost nothing until they are seen. Ctrl+C copies a
/// row. Rows are always numbered as the caller has them, however they are sorted.
class TableView : public QTreeView {
public:
    TableView(const QString& name, std::vector<Column> columns);

    /// Call it whenever the data behind the columns has changed.
    void setRowCount(std::size_t count);
    void setPlaceholder(const QString& text);
    std::optional<int> currentRow() const;
    /// Lists the rows in ascending order, if the selection mode allows several.
    std::vector<int> selectedRows() const;
    void setCurrentRow(std::optional<int> row);
    Table table() const { return tableOf(*model()); }

    /// A click, the space bar or Enter calls this.
    std::function<void(int row)> onPicked;
    /// A double click calls this. If it is set, Enter comes here instead.
    std::function<void(int row)> onOpened;

protected:
    void keyPressEvent(QKeyEvent* event) override;
    void paintEvent(QPaintEvent* event) override;

private:
    class Model;
    Model* m_model;
    QString m_placeholder;
};

} // namespace shardscope
