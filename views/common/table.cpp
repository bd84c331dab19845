#include "views/common/table.h"

#include "engine/support/text.h"
#include "views/common/theme.h"

#include <QApplication>
#include <QClipboard>
#include <QHeaderView>
#include <QKeyEvent>
#include <QPainter>
#include <QStyledItemDelegate>

#include <cmath>
#include <numeric>

namespace shardscope {
namespace {

constexpr int barRole = rawValueRole + 1;
constexpr int leastStretchedWidth = 130;

class BarDelegate : public QStyledItemDelegate {
public:
    using QStyledItemDelegate::QStyledItemDelegate;

    void paint(QPainter* painter, const QStyleOptionViewItem& option, const QModelIndex& index) const override {
        QStyledItemDelegate::paint(painter, option, index);
        const QVariant bar = index.data(barRole);
        if (!bar.isValid())
            return;
        QRectF area = QRectF(option.rect).adjusted(6, 3, -2, -3);
        area.setWidth(area.width() * std::clamp(bar.toDouble(), 0.0, 1.0));
        QColor colour = theme().accent;
        colour.setAlpha(theme().dark ? 64 : 44);
        painter->fillRect(area, colour);
    }

protected:
    /// The style gives cells no room at their sides, as it does their headings.
    void initStyleOption(QStyleOptionViewItem* option, const QModelIndex& index) const override {
        QStyledItemDelegate::initStyleOption(option, index);
        // The outline of a check box is a shade of this colour, and would vanish in the dark theme.
        if (theme().dark)
            option->palette.setColor(QPalette::Window, theme().muted);
        if (option->displayAlignment & Qt::AlignRight) {
            option->text += QString(option->icon.isNull() ? 3 : 0, QChar::Nbsp);
            option->decorationPosition = QStyleOptionViewItem::Right;
        } else if (option->icon.isNull()) {
            option->text.prepend(QChar::Nbsp);
        }
    }
};

} // namespace

class TableView::Model : public QAbstractTableModel {
public:
    Model(std::vector<Column> columns, QObject* parent) : QAbstractTableModel(parent), m_columns(std::move(columns)) {}

    const std::vector<Column>& columns() const { return m_columns; }
    int rowAt(const QModelIndex& index) const { return m_order[index.row()]; }
    QModelIndex indexOf(int row) const {
        return index(static_cast<int>(std::ranges::find(m_order, row) - m_order.begin()), 0);
    }

    void reset(std::size_t count) {
        beginResetModel();
        m_order.resize(count);
        std::iota(m_order.begin(), m_order.end(), 0);
        if (m_sortColumn >= 0)
            sortRows();
        endResetModel();
    }

    void sort(int column, Qt::SortOrder order) override {
        m_sortColumn = column;
        m_descending = order == Qt::DescendingOrder;
        reset(m_order.size());
    }

    int rowCount(const QModelIndex& parent) const override {
        return parent.isValid() ? 0 : static_cast<int>(m_order.size());
    }
    int columnCount(const QModelIndex& parent) const override {
        return parent.isValid() ? 0 : static_cast<int>(m_columns.size());
    }

    QVariant data(const QModelIndex& index, int role) const override {
        if (!index.isValid())
            return {};
        const Column& column = m_columns[index.column()];
        const auto cell = [&] { return column.cell(rowAt(index)); };
        switch (role) {
        case Qt::DisplayRole:
            return cell().text;
        case Qt::ToolTipRole:
            return column.alignment == Column::Left && !cell().text.isEmpty() ? toolTipText({cell().text}) : QVariant();
        case Qt::TextAlignmentRole:
            return alignmentOf(column);
        case Qt::DecorationRole:
            return decorationOf(cell());
        case Qt::CheckStateRole:
            return !cell().ticked ? QVariant() : *cell().ticked ? Qt::Checked : Qt::Unchecked;
        case rawValueRole:
            return cell().raw;
        case barRole:
            return cell().bar ? QVariant(*cell().bar) : QVariant();
        default:
            return {};
        }
    }

    QVariant headerData(int section, Qt::Orientation orientation, int role) const override {
        if (orientation != Qt::Horizontal || section < 0 || section >= columnCount({}))
            return {};
        const Column& column = m_columns[section];
        if (role == Qt::TextAlignmentRole)
            return alignmentOf(column);
        return role == Qt::DisplayRole ? column.title : role == Qt::ToolTipRole ? column.help : QVariant();
    }

private:
    static int alignmentOf(const Column& column) {
        return static_cast<int>(Qt::AlignVCenter |
                                (column.alignment == Column::Right ? Qt::AlignRight : Qt::AlignLeft));
    }

    static QVariant decorationOf(const Cell& cell) {
        if (cell.tone)
            return iconOf(*cell.tone);
        return cell.swatch.isValid() ? swatchOf(cell.swatch) : QVariant();
    }

    void sortRows() {
        struct Key {
            double number;
            std::string text;
        };
        std::vector<Key> keys;
        for (const int row : m_order) {
            const Cell cell = m_columns[m_sortColumn].cell(row);
            // NaN is what people look for, so it sorts with the largest.
            const double number = !cell.raw.isValid()               ? -HUGE_VAL
                                  : std::isnan(cell.raw.toDouble()) ? HUGE_VAL
                                                                    : cell.raw.toDouble();
            keys.push_back({number, cell.raw.isValid() ? std::string() : cell.text.toStdString()});
        }
        std::ranges::stable_sort(m_order, [&](int left, int right) {
            const Key& a = keys[m_descending ? right : left];
            const Key& b = keys[m_descending ? left : right];
            return a.number != b.number ? a.number < b.number : naturalLess(a.text, b.text);
        });
    }

    std::vector<Column> m_columns;
    std::vector<int> m_order;
    int m_sortColumn = -1;
    bool m_descending = false;
};

Cell countCell(std::optional<Index> count) {
    return count ? Cell{countText(*count), static_cast<qlonglong>(*count)} : Cell();
}

Cell bytesCell(std::optional<Index> bytes) {
    return bytes ? Cell{bytesText(*bytes), static_cast<qlonglong>(*bytes)} : Cell();
}

Cell numberCell(std::optional<double> value, double largest) {
    if (!value)
        return {};
    const bool hasBar = largest > 0 && std::isfinite(*value);
    return {numberText(*value, 3), *value, hasBar ? std::optional(*value / largest) : std::nullopt};
}

TableView::TableView(const QString& name, std::vector<Column> columns) : m_model(new Model(std::move(columns), this)) {
    setObjectName(name);
    makeTable(m_model, this);
    setItemDelegate(new BarDelegate(this));
    header()->setStretchLastSection(false);
    header()->setMinimumSectionSize(56);
    for (int column = 0; column < m_model->columnCount({}); ++column)
        header()->resizeSection(column, m_model->columns()[column].width);
    // Qt's own stretching would squeeze the names to nothing in a narrow window, rather than scroll.
    connect(header(), &QHeaderView::geometriesChanged, this, [this] {
        int spare = viewport()->width();
        std::vector<int> stretched;
        for (int column = 0; column < m_model->columnCount({}); ++column) {
            if (m_model->columns()[column].width == 0)
                stretched.push_back(column);
            else
                spare -= columnWidth(column);
        }
        for (const int column : stretched)
            header()->resizeSection(column, std::max(leastStretchedWidth, spare / static_cast<int>(stretched.size())));
    });
    header()->setSortIndicator(-1, Qt::AscendingOrder);
    header()->setSortIndicatorClearable(true);
    setSortingEnabled(true);
    connect(this, &QTreeView::clicked, this, [this](const QModelIndex& index) {
        if (onPicked)
            onPicked(m_model->rowAt(index));
    });
    connect(this, &QTreeView::doubleClicked, this, [this](const QModelIndex& index) {
        if (onOpened)
            onOpened(m_model->rowAt(index));
    });
}

void TableView::setRowCount(std::size_t count) {
    m_model->reset(count);
}

void TableView::setPlaceholder(const QString& text) {
    m_placeholder = text;
    viewport()->update();
}

std::optional<int> TableView::currentRow() const {
    return selectionModel()->hasSelection() && currentIndex().isValid() ? std::optional(m_model->rowAt(currentIndex()))
                                                                        : std::nullopt;
}

std::vector<int> TableView::selectedRows() const {
    std::vector<int> rows;
    for (const QModelIndex& index : selectionModel()->selectedRows())
        rows.push_back(m_model->rowAt(index));
    std::ranges::sort(rows);
    return rows;
}

void TableView::setCurrentRow(std::optional<int> row) {
    setCurrentIndex(row ? m_model->indexOf(*row) : QModelIndex());
}

void TableView::keyPressEvent(QKeyEvent* event) {
    const auto& onEnter = onOpened ? onOpened : onPicked;
    const bool onRow = currentIndex().isValid();
    if (onRow && event->matches(QKeySequence::Copy)) {
        QStringList cells;
        for (const Column& column : m_model->columns())
            cells << column.cell(m_model->rowAt(currentIndex())).text;
        QApplication::clipboard()->setText(cells.join('\t'));
    } else if (onRow && onEnter && (event->key() == Qt::Key_Return || event->key() == Qt::Key_Enter)) {
        onEnter(m_model->rowAt(currentIndex()));
    } else if (onRow && onPicked && event->key() == Qt::Key_Space) {
        onPicked(m_model->rowAt(currentIndex()));
    } else {
        QTreeView::keyPressEvent(event);
    }
}

void TableView::paintEvent(QPaintEvent* event) {
    QTreeView::paintEvent(event);
    if (m_model->rowCount({}) == 0) {
        QPainter painter(viewport());
        drawPlaceholder(painter, viewport()->rect(), m_placeholder);
    }
}

} // namespace shardscope
