#include "views/health/health_plot.h"

#include "views/common/theme.h"

namespace shardscope {

QRgb colourOfLevel(int level) {
    if (level == health_level::unknown || level == health_level::notFinite)
        return level == health_level::unknown ? 0 : theme().nan.rgb();
    const double share = static_cast<double>(level - health_level::calm) / (health_level::highest - health_level::calm);
    // A healthy layer's gradient easily grows by half from one sample to the next.
    const double heat = std::clamp((share - 0.1) / 0.7, 0.0, 1.0);
    return (heat < 0.5 ? blend(theme().tint(theme().good, 0.2), theme().series(1), 2 * heat)
                       : blend(theme().series(1), theme().bad, 2 * heat - 1))
        .rgb();
}

HealthPlot::HealthPlot(StepAxis& axis, const HealthMap& map) : StepPlot(axis), m_map(map) {
    setObjectName("health_map");
    setAccessibleName(tr("Health map"));
    yAxis->setRangeReversed(true);
    for (const QCPAxis* each : {xAxis, yAxis})
        each->grid()->setVisible(false);
    drawOnLayer("main", [this](QCPPainter& painter) { drawCells(painter); });
}

void HealthPlot::refresh() {
    const QFontMetrics metrics(smallFont());
    labelPositions(
        *yAxis, std::ssize(m_map.layers), std::max(1, (height() - 30) / (metrics.height() + 3)), [&](Index row) {
            return metrics.elidedText(qt(m_map.layers[row]), Qt::ElideLeft, axisRect()->minimumMargins().left() - 14);
        });
    replotSoon();
}

void HealthPlot::resizeEvent(QResizeEvent* event) {
    StepPlot::resizeEvent(event);
    refresh();
}

void HealthPlot::drawCells(QCPPainter& painter) const {
    const QRect area = axisRect()->rect();
    const Index rows = std::ssize(m_map.layers);
    if (rows == 0 || area.isEmpty() || std::ssize(m_map.cells) != rows * m_map.columns)
        return;
    painter.fillRect(area, QBrush(theme().border, Qt::BDiagPattern));
    const int lines = static_cast<int>(std::min<Index>(rows, area.height()));
    const auto pixelOf = [&](int column) {
        const auto step = static_cast<double>(m_map.firstStep + column * m_map.stepsPerColumn);
        return static_cast<int>(std::clamp<double>(xAxis->coordToPixel(step - 0.5) - area.left(), -3, area.width()));
    };
    std::vector<std::pair<int, int>> spans;
    for (int column = 0; column < m_map.columns; ++column)
        spans.emplace_back(std::max(0, pixelOf(column)),
                           std::min(area.width(), std::max(pixelOf(column) + 2, pixelOf(column + 1))));
    QImage image(area.width(), lines, QImage::Format_Indexed8);
    image.fill(health_level::unknown);
    for (int level = 0; level <= health_level::notFinite; ++level)
        image.setColor(level, colourOfLevel(level));
    for (Index row = 0; row < rows; ++row) {
        uchar* line = image.scanLine(static_cast<int>(row * lines / rows));
        for (int column = 0; column < m_map.columns; ++column) {
            const auto level = static_cast<uchar>(std::clamp(m_map.levelAt(row, column), 0, health_level::notFinite));
            for (int x = spans[column].first; x < spans[column].second; ++x)
                line[x] = std::max(line[x], level);
        }
    }
    painter.drawImage(area, image);
    painter.setPen(theme().surface);
    for (int line = 1; line < lines && area.height() >= 8 * lines; ++line) {
        const int y = area.top() + line * area.height() / lines;
        painter.drawLine(QLineF(area.left(), y, area.right(), y));
    }
}

void HealthPlot::mouseMoveEvent(QMouseEvent* event) {
    StepPlot::mouseMoveEvent(event);
    const Index row = std::llround(yAxis->pixelToCoord(event->position().y()));
    const Index step = std::llround(xAxis->pixelToCoord(event->position().x()));
    const Index column = (step - m_map.firstStep) / m_map.stepsPerColumn;
    if (row < 0 || row >= std::ssize(m_map.layers) || step < m_map.firstStep || column >= m_map.columns)
        return;
    const int level = m_map.levelAt(row, column);
    showToolTip(
        this, event->position(),
        {qt(m_map.layers[row]),
         tr("step %1: %2")
             .arg(countText(step), level == health_level::unknown     ? tr("not checked")
                                   : level == health_level::notFinite ? tr("not finite")
                                   : level == health_level::highest
                                       ? tr("%1 times the usual, or more").arg(health_level::changeAt(level))
                                       : tr("%1 times the usual").arg(numberText(health_level::changeAt(level), 2)))});
}

} // namespace shardscope
