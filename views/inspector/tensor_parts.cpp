#include "views/inspector/tensor_parts.h"

#include "views/common/plot.h"
#include "views/common/theme.h"
#include "views/common/widgets.h"

#include <QComboBox>
#include <QSpinBox>

namespace shardscope {

HistogramView::HistogramView(std::function<void(double, double)> onRange) : m_plot(named("histogram", new Plot)) {
    setLayout(column({m_plot}));
    m_plot->setMinimumHeight(76);
    m_plot->setToolTip(tr("Drag across the histogram to set the range of the colours"));
    m_plot->yAxis->setScaleType(QCPAxis::stLogarithmic);
    const auto ticker = QSharedPointer<QCPAxisTickerLog>::create();
    ticker->setTickCount(3);
    m_plot->yAxis->setTicker(ticker);
    m_plot->setSelectionRectMode(QCP::srmCustom);
    connect(m_plot->selectionRect(), &QCPSelectionRect::accepted, this,
            [this, onRange = std::move(onRange)](const QRect& area) {
                QCPRange range = m_plot->selectionRect()->range(m_plot->xAxis);
                range.normalize();
                if (std::abs(area.width()) > 3)
                    onRange(range.lower, range.upper);
            });
}

void HistogramView::setHistogram(const Histogram& histogram, const ColourScale& scale) {
    constexpr double floor = 0.5;
    m_plot->clearGraphs();
    m_plot->selectionRect()->setPen(QPen(theme().accent));
    m_plot->selectionRect()->setBrush(QColor(128, 128, 128, 50));
    m_plot->xAxis->setScaleType(scale.logarithmic ? QCPAxis::stLogarithmic : QCPAxis::stLinear);
    m_plot->xAxis->setTicker(
        QSharedPointer<QCPAxisTicker>(scale.logarithmic ? new QCPAxisTickerLog : new QCPAxisTicker));
    m_plot->xAxis->setNumberFormat("g");
    m_plot->xAxis->setNumberPrecision(4);
    m_plot->yAxis->setNumberFormat("g");
    for (QCPAxis* axis : {m_plot->xAxis, m_plot->yAxis})
        axis->setVisible(!histogram.counts.empty());
    m_plot->replotSoon();
    if (histogram.counts.empty())
        return;
    for (const bool inside : {false, true}) {
        QCPGraph* graph = m_plot->addGraph();
        graph->setLineStyle(QCPGraph::lsStepLeft);
        graph->setPen(Qt::NoPen);
        graph->setBrush(inside ? theme().tint(theme().accent, 0.75) : theme().border);
        for (std::size_t bin = 0; bin < histogram.counts.size(); ++bin) {
            const bool shown = !inside || (histogram.edges[bin + 1] >= scale.low && histogram.edges[bin] <= scale.high);
            graph->addData(histogram.edges[bin],
                           shown ? std::max(static_cast<double>(histogram.counts[bin]), floor) : floor);
        }
        graph->addData(histogram.edges.back(), floor);
    }
    m_plot->xAxis->setRange(histogram.edges.front(), histogram.edges.back());
    m_plot->yAxis->setRange(floor * 1.01, 1.5 * static_cast<double>(std::ranges::max(histogram.counts)));
}

SliceBar::SliceBar(std::function<void()> onChanged) : m_onChanged(std::move(onChanged)) {
    setLayout(row({}));
    hide();
}

void SliceBar::setShape(const std::vector<Index>& shape) {
    if (shape == m_shape)
        return;
    m_shape = shape;
    const int axes = static_cast<int>(shape.size());
    m_rowAxis = axes - 2;
    m_columnAxis = axes - 1;
    m_positions.clear();
    clearLayout(layout());
    setVisible(axes > 2);
    if (axes <= 2)
        return;
    QStringList names;
    std::vector<std::pair<int, int>> pairs;
    for (int rowAxis = axes - 2; rowAxis >= 0; --rowAxis) {
        for (int columnAxis = axes - 1; columnAxis > rowAxis; --columnAxis) {
            names << tr("Axes %1 and %2").arg(rowAxis).arg(columnAxis);
            pairs.emplace_back(rowAxis, columnAxis);
        }
    }
    layout()->addWidget(makeChoice("axes", names, [this, pairs](int chosen) {
        std::tie(m_rowAxis, m_columnAxis) = pairs[chosen];
        showAxes();
        m_onChanged();
    }));
    for (int axis = 0; axis < axes; ++axis) {
        QSpinBox* position = m_positions.emplace_back(named(QString("axis_%1").arg(axis), new QSpinBox));
        position->setPrefix(tr("axis %1: ").arg(axis));
        position->setRange(0, static_cast<int>(std::clamp<Index>(shape[axis] - 1, 0, std::numeric_limits<int>::max())));
        connect(position, &QSpinBox::valueChanged, this, m_onChanged);
        layout()->addWidget(position);
    }
    showAxes();
}

void SliceBar::showAxes() {
    for (int axis = 0; axis < std::ssize(m_positions); ++axis)
        m_positions[axis]->setVisible(axis != m_rowAxis && axis != m_columnAxis);
}

QSizeF SliceBar::matrixSize() const {
    const auto size = [this](int axis) { return axis < 0 ? 1.0 : static_cast<double>(m_shape[axis]); };
    return {size(m_columnAxis), size(m_rowAxis)};
}

void SliceBar::describeIn(TileRequest& request) const {
    if (m_positions.empty())
        return;
    request.rowAxis = m_rowAxis;
    request.columnAxis = m_columnAxis;
    request.position = indexAt({});
}

std::vector<Index> SliceBar::indexAt(QPointF cell) const {
    std::vector<Index> index;
    for (int axis = 0; axis < std::ssize(m_shape); ++axis) {
        const double at = axis == m_rowAxis ? cell.y() : axis == m_columnAxis ? cell.x() : m_positions[axis]->value();
        index.push_back(std::max<Index>(0, std::min(static_cast<Index>(at), m_shape[axis] - 1)));
    }
    return index;
}

std::optional<QPointF> SliceBar::cellOf(const std::vector<Index>& index) const {
    const auto along = [&](int axis) { return axis < 0 ? 0.0 : static_cast<double>(index[axis]); };
    const QPointF cell(along(m_columnAxis), along(m_rowAxis));
    return indexAt(cell) == index ? std::optional(cell) : std::nullopt;
}

void SliceBar::moveTo(const std::vector<Index>& index) {
    if (cellOf(index))
        return;
    for (std::size_t axis = 0; axis < m_positions.size(); ++axis) {
        const QSignalBlocker quiet(m_positions[axis]);
        m_positions[axis]->setValue(static_cast<int>(index[axis]));
    }
    m_onChanged();
}

} // namespace shardscope
