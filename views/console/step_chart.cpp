#include "views/console/step_chart.h"

#include "views/common/theme.h"
#include "views/console/bar_chart.h"

#include <QScrollArea>
#include <QScrollBar>

#include <cmath>

namespace shardscope {
namespace {

constexpr int mostLegendLines = 6;

QString valueText(double value, StepChart::Unit unit) {
    if (unit == StepChart::Bytes)
        return bytesLabel(value);
    if (unit == StepChart::Percent)
        return numberText(100 * value, 3) + '%';
    return std::abs(value) >= 10'000 && std::abs(value) < 1e15 ? shortCountText(std::llround(value))
                                                               : numberText(value);
}

QString clockText(double seconds) {
    const Index whole = std::llround(seconds);
    return QString("%1:%2:%3")
        .arg(whole / 3600)
        .arg(whole / 60 % 60, 2, 10, QChar('0'))
        .arg(whole % 60, 2, 10, QChar('0'));
}

class StepTicker : public QCPAxisTicker {
public:
    explicit StepTicker(const StepAxis& axis) : m_axis(axis) {}

protected:
    double getTickStep(const QCPRange& range) override {
        const double clock = !m_axis.isTime || range.size() < 300 ? 1 : range.size() < 18'000 ? 60 : 3600;
        const double step = clock * std::max(1.0, std::floor(QCPAxisTicker::getTickStep(range / clock)));
        m_exact = range.upper / step > 50;
        return step;
    }
    QString getTickLabel(double tick, const QLocale&, QChar, int) override {
        if (m_axis.isTime)
            return clockText(tick);
        return m_exact ? countText(std::llround(tick)) : shortCountText(std::llround(tick));
    }

private:
    const StepAxis& m_axis;
    bool m_exact = false;
};

class ValueTicker : public QCPAxisTicker {
public:
    explicit ValueTicker(StepChart::Unit unit) : m_unit(unit) { setTickCount(4); }
    bool logarithmic = false;

protected:
    /// Even steps would crowd at the top of a logarithmic axis.
    QVector<double> createTickVector(double step, const QCPRange& range) override {
        if (!logarithmic || range.lower <= 0 || range.upper < 4 * range.lower)
            return QCPAxisTicker::createTickVector(step, range);
        const double decades = std::log10(range.upper / range.lower);
        QVector<double> ticks;
        for (auto power = static_cast<int>(std::floor(std::log10(range.lower))); std::pow(10, power) <= range.upper;
             power += static_cast<int>(std::ceil(decades / 4)))
            for (const double digit : decades < 2.2 ? QVector<double>{1, 3} : QVector<double>{1})
                ticks << digit * std::pow(10, power);
        return ticks;
    }
    double getTickStep(const QCPRange& range) override {
        m_narrow = m_unit == StepChart::Plain && range.size() < std::abs(range.center()) / 50;
        const double scale =
            m_unit == StepChart::Bytes && range.upper > 1 ? std::pow(1024, std::floor(std::log2(range.upper) / 10)) : 1;
        return scale * QCPAxisTicker::getTickStep(range / scale);
    }
    QString getTickLabel(double tick, const QLocale&, QChar, int) override {
        return m_narrow ? numberText(tick, 9) : valueText(tick, m_unit).replace(".00 ", " ").replace(".0 ", " ");
    }

private:
    StepChart::Unit m_unit;
    /// The ticks differ only in later digits.
    bool m_narrow = false;
};

/// Puts the legend in the corner where it hides the fewest points.
void placeLegend(QCustomPlot& plot) {
    const std::array<Qt::Alignment, 3> corners{Qt::AlignRight | Qt::AlignTop, Qt::AlignRight | Qt::AlignBottom,
                                               Qt::AlignLeft | Qt::AlignTop};
    std::array<int, 3> hidden{};
    const QCPRange steps = plot.xAxis->range();
    for (int graph = 0; graph < plot.graphCount(); ++graph)
        for (const QCPGraphData& point : *plot.graph(graph)->data())
            if (const bool high = point.value > plot.yAxis->range().center(); steps.contains(point.key))
                if (const bool right = point.key > steps.center(); right || high)
                    ++hidden[!right ? 2 : high ? 0 : 1];
    const auto emptiest = static_cast<std::size_t>(std::ranges::min_element(hidden) - hidden.begin());
    plot.axisRect()->insetLayout()->setInsetAlignment(0, corners[emptiest]);
}

bool insideScrollingArea(const QWidget* widget) {
    for (; widget; widget = widget->parentWidget())
        if (const auto* area = qobject_cast<const QScrollArea*>(widget))
            return area->verticalScrollBar()->maximum() > 0;
    return false;
}

} // namespace

void StepAxis::setExtent(Index first, Index last) {
    m_extent = {static_cast<double>(first), static_cast<double>(std::max(last, first + 10))};
    m_extent.upper += m_extent.size() * 0.015;
    if (m_following && m_range != m_extent) {
        m_range = m_extent;
        emit rangeChanged();
    }
}

void StepAxis::moveTo(QCPRange range) {
    if (range.size() >= m_extent.size())
        return follow();
    m_following = false;
    m_range = (range.size() < 4 ? m_range : range).bounded(m_extent.lower, m_extent.upper);
    emit rangeChanged();
    emit moved();
}

void StepAxis::follow() {
    const bool changes = !std::exchange(m_following, true);
    m_range = m_extent;
    emit rangeChanged();
    if (changes)
        emit moved();
}

StepWindow StepAxis::window(int pixels) const {
    const int buckets = std::clamp(pixels, 100, 4000);
    if (m_following)
        return {.buckets = buckets};
    const double spare = m_range.size() / 2;
    return {std::llround(m_range.lower - spare), std::llround(m_range.upper + spare), 2 * buckets};
}

void StepAxis::setCursor(std::optional<double> step) {
    if (std::exchange(m_cursor, step) != step)
        emit cursorMoved();
}

void StepPlot::drawMarks(QCPPainter& painter) const {
    const QRect area = axisRect()->rect();
    painter.setAntialiasing(true);
    painter.setFont(smallFont());
    for (const StepMark& mark : m_axis.marks) {
        if (!xAxis->range().contains(static_cast<double>(mark.step)))
            continue;
        const QPointF at = positionOf(mark);
        if (mark.kind == StepMark::Freeze || mark.kind == StepMark::Resume) {
            const bool freeze = mark.kind == StepMark::Freeze;
            painter.setPen(QPen(theme().muted, 1, freeze ? Qt::DashLine : Qt::DotLine));
            painter.drawLine(QLineF(at.x(), area.top(), at.x(), area.bottom()));
            if (labelsMarks)
                painter.drawText(QPointF(at.x() + 5, area.top() + (freeze ? 12 : 26)),
                                 freeze ? tr("freeze") : tr("resumed"));
        } else if (showsCheckpoints && mark.kind != StepMark::Alert && mark.kind != StepMark::Picked) {
            const bool whole = mark.kind == StepMark::Checkpoint;
            painter.setPen(QPen(whole ? theme().surface : theme().bad, 1.5));
            painter.setBrush(whole ? theme().accent : theme().surface);
            painter.drawPolygon(QPolygonF{{0, -7}, {6, 0}, {0, 7}, {-6, 0}}.translated(at));
        }
    }
    painter.setPen(QPen(theme().nan, 1.8));
    for (const Index step : nonFinite) {
        const QPointF at(xAxis->coordToPixel(static_cast<double>(step)), area.top() + 5);
        if (xAxis->range().contains(static_cast<double>(step)))
            painter.drawLines(QList{QLineF(-3, -3, 3, 3).translated(at), QLineF(-3, 3, 3, -3).translated(at)});
    }
    if (!placeholder.isEmpty())
        drawPlaceholder(painter, area, placeholder);
}

void StepPlot::drawAlerts(QCPPainter& painter) const {
    for (const StepMark& mark : m_axis.marks)
        if (const auto step = static_cast<double>(mark.step);
            (mark.kind == StepMark::Alert || mark.kind == StepMark::Picked) && xAxis->range().contains(step)) {
            const double x = xAxis->coordToPixel(step);
            painter.setPen(QPen(theme().tint(mark.kind == StepMark::Alert ? theme().bad : theme().text, 0.25), 5));
            painter.drawLine(QLineF(x, axisRect()->top(), x, axisRect()->bottom()));
        }
}

void StepPlot::drawCursor(QCPPainter& painter) const {
    const std::optional<double> step = m_axis.cursor();
    if (!step || !xAxis->range().contains(*step))
        return;
    const double x = xAxis->coordToPixel(*step);
    painter.setPen(theme().tint(theme().text, 0.45));
    painter.drawLine(QLineF(x, axisRect()->top(), x, axisRect()->bottom()));
}

StepPlot::StepPlot(StepAxis& axis) : m_axis(axis) {
    // An alert lies under the curve, or it would hide the spike that it marks.
    drawOnLayer("grid", [this](QCPPainter& painter) { drawAlerts(painter); });
    drawOnLayer("axes", [this](QCPPainter& painter) { drawMarks(painter); });
    drawOnLayer("overlay", [this](QCPPainter& painter) { drawCursor(painter); });
    setInteraction(QCP::iRangeDrag);
    setInteraction(QCP::iRangeZoom);
    axisRect()->setRangeDrag(Qt::Horizontal);
    axisRect()->setRangeZoom(Qt::Horizontal);
    xAxis->setTicker(QSharedPointer<StepTicker>::create(axis));
    xAxis->setTickLabelPadding(8);
    xAxis->setRange(axis.range());
    connect(xAxis, qOverload<const QCPRange&>(&QCPAxis::rangeChanged), this, [this](QCPRange range) {
        if (!m_syncing)
            m_axis.moveTo(range);
    });
    connect(&axis, &StepAxis::rangeChanged, this, [this] {
        const QScopedValueRollback syncing(m_syncing, true);
        xAxis->setRange(m_axis.range());
        if (onRangeChanged)
            onRangeChanged();
        if (isVisible())
            replotSoon();
    });
    connect(&axis, &StepAxis::cursorMoved, this, [this] {
        if (isVisible())
            layer("overlay")->replot();
    });
}

QPointF StepPlot::positionOf(const StepMark& mark) const {
    return {xAxis->coordToPixel(static_cast<double>(mark.step)), static_cast<double>(axisRect()->bottom())};
}

const StepMark* StepPlot::checkpointAt(QPointF position) const {
    const StepMark* nearest = nullptr;
    double least = 12;
    for (const StepMark& mark : m_axis.marks)
        if (const double distance = QLineF(positionOf(mark), position).length();
            showsCheckpoints && !mark.path.empty() && distance < least) {
            nearest = &mark;
            least = distance;
        }
    return nearest;
}

void StepPlot::wheelEvent(QWheelEvent* event) {
    if (insideScrollingArea(this) && !(event->modifiers() & Qt::ControlModifier))
        return event->ignore();
    Plot::wheelEvent(event);
    event->accept();
}

void StepPlot::mouseMoveEvent(QMouseEvent* event) {
    Plot::mouseMoveEvent(event);
    const bool inside = axisRect()->rect().contains(event->pos());
    m_axis.setCursor(inside ? std::optional(std::round(xAxis->pixelToCoord(event->position().x()))) : std::nullopt);
    const StepMark* mark = checkpointAt(event->position());
    setCursor(mark ? Qt::PointingHandCursor : Qt::ArrowCursor);
    setToolTip(!mark ? QString()
                     : toolTipText({mark->kind == StepMark::Damaged ? tr("Damaged checkpoint") : tr("Checkpoint"),
                                    qt(mark->path), tr("Click to open it")}));
}

void StepPlot::mouseReleaseEvent(QMouseEvent* event) {
    const bool clicked = !mMouseHasMoved && event->button() == Qt::LeftButton;
    Plot::mouseReleaseEvent(event);
    if (const StepMark* mark = checkpointAt(event->position()); mark && clicked) {
        emit m_axis.checkpointClicked(std::string(mark->path));
    } else if (!std::exchange(m_doubleClicked, false) && clicked && axisRect()->rect().contains(event->pos())) {
        constexpr double pixels = 6;
        m_click = {xAxis->pixelToCoord(event->position().x()), pixels * xAxis->range().size() / axisRect()->width()};
        m_clickDelay.start();
    }
}

void StepPlot::mouseDoubleClickEvent(QMouseEvent*) {
    m_clickDelay.stop();
    m_doubleClicked = true;
    m_axis.follow();
}

void StepPlot::leaveEvent(QEvent*) {
    m_axis.setCursor(std::nullopt);
}

StepChart::StepChart(StepAxis& axis, const QString& name, const QString& title, Unit unit, bool fromZero)
    : Card(title), m_axis(axis), m_unit(unit), m_fromZero(fromZero), m_plot(new StepPlot(axis)) {
    setObjectName(name);
    body()->addWidget(m_plot, 1);
    layout()->setContentsMargins(14, 10, 8, 4);
    layout()->setSpacing(2);
    m_plot->setMinimumHeight(98);
    m_plot->yAxis->setTicker(QSharedPointer<ValueTicker>::create(unit));
    m_plot->onThemeChanged = [this] { rebuild(); };
    m_plot->onRangeChanged = [this] { fitValues(); };
    connect(&axis, &StepAxis::cursorMoved, this, &StepChart::showValues);
}

void StepChart::setLogScale(bool log) {
    QCPAxis& axis = *m_plot->yAxis;
    if (log == (axis.scaleType() == QCPAxis::stLogarithmic))
        return;
    axis.setScaleType(log ? QCPAxis::stLogarithmic : QCPAxis::stLinear);
    qSharedPointerCast<ValueTicker>(axis.ticker())->logarithmic = log;
}

void StepChart::setLines(std::vector<ChartLine> lines, const QString& placeholder) {
    m_lines = std::move(lines);
    std::erase_if(m_lines,
                  [](const ChartLine& line) { return line.curve.steps.empty() && line.curve.nonFinite.empty(); });
    m_plot->placeholder = m_lines.empty() ? placeholder : QString();
    m_plot->yAxis->setVisible(!m_lines.empty());
    rebuild();
    showValues();
}

void StepChart::rebuild() {
    m_plot->clearGraphs();
    m_plot->nonFinite.clear();
    int labels = 0;
    for (const ChartLine& line : m_lines) {
        const Curve& curve = line.curve;
        const QColor colour = theme().series(line.colour);
        const auto addGraph = [&](const std::vector<double>& values, const QPen& pen) {
            QCPGraph* graph = m_plot->addGraph();
            graph->setData({curve.steps.begin(), curve.steps.end()}, {values.begin(), values.end()}, true);
            graph->setPen(pen);
            return graph;
        };
        if (!curve.low.empty()) {
            // Each bucket gets an upright stroke, because a filled band one pixel wide could fade a spike away.
            QVector<double> steps;
            QVector<double> values;
            for (std::size_t at = 0; at < curve.steps.size(); ++at) {
                steps << curve.steps[at] << curve.steps[at];
                values << curve.low[at] << curve.high[at];
            }
            QCPGraph* band = addGraph(curve.low, QPen(theme().tint(colour, 0.5), 1));
            band->setData(steps, values, true);
            band->setAdaptiveSampling(false);
            band->setAntialiased(false);
            band->removeFromLegend();
        }
        // Qt strokes long lines that are wider than a pixel far more slowly.
        QCPGraph* graph = addGraph(curve.mean, QPen(colour, curve.steps.size() > 150 ? 1 : 1.5, line.style));
        graph->setName(line.label);
        if ((line.dots && curve.steps.size() < 100) || curve.steps.size() == 1)
            graph->setScatterStyle(QCPScatterStyle(QCPScatterStyle::ssCircle, colour, theme().surface, 6));
        if (line.label.isEmpty() || !line.inLegend || ++labels > mostLegendLines)
            graph->removeFromLegend();
        m_plot->nonFinite.insert(m_plot->nonFinite.end(), curve.nonFinite.begin(), curve.nonFinite.end());
    }
    m_plot->legend->setVisible(labels > 1);
    m_plot->setAccessibleName(accessibleName());
    fitValues();
    m_plot->replotSoon();
}

void StepChart::fitValues() {
    const bool log = m_plot->yAxis->scaleType() == QCPAxis::stLogarithmic;
    double low = std::numeric_limits<double>::infinity();
    double high = -low;
    for (int at = 0; at < m_plot->graphCount(); ++at) {
        const QCPGraph& graph = *m_plot->graph(at);
        bool found = false;
        const QCPRange range = graph.getValueRange(found, log ? QCP::sdPositive : QCP::sdBoth, m_axis.range());
        if (found) {
            low = std::min(low, range.lower);
            high = std::max(high, range.upper);
        }
    }
    if (low > high)
        return;
    const double margin = high > low ? (high - low) * 0.06 : std::max(std::abs(high) * 0.1, 1e-12);
    if (log)
        m_plot->yAxis->setRange(low / 1.08, high * 1.08);
    else if (m_fromZero && low >= 0)
        m_plot->yAxis->setRange(0, high > 0 ? high * 1.08 : 1);
    else
        m_plot->yAxis->setRange(low - margin, high + margin);
    placeLegend(*m_plot);
}

QString StepChart::valueOf(const ChartLine& line) const {
    const std::optional<double> cursor = m_axis.cursor();
    const Curve& curve = line.curve;
    const double step = cursor.value_or(m_axis.range().upper + 1);
    const auto at = std::ranges::upper_bound(curve.steps, step + 0.5) - curve.steps.begin() - 1;
    const auto bad = std::ranges::upper_bound(curve.nonFinite, std::llround(step));
    const auto position = static_cast<std::size_t>(at);
    if (bad != curve.nonFinite.begin() && (at < 0 || static_cast<double>(bad[-1]) > curve.steps[position]))
        return tr("not finite");
    if (at < 0)
        return {};
    // The mean may be smoothed, and the band has the values themselves.
    if (!curve.low.empty() && (cursor || curve.low[position] == curve.high[position]))
        return valueText(curve.low[position], m_unit) +
               (curve.low[position] == curve.high[position]
                    ? QString()
                    : tr(" to %1").arg(valueText(curve.high[position], m_unit)));
    return valueText(curve.mean[position], m_unit);
}

void StepChart::showValues() {
    const std::optional<double> cursor = m_axis.cursor();
    QStringList values;
    for (const ChartLine& line : m_lines)
        if (const QString value = valueOf(line); !value.isEmpty())
            values << (line.label.isEmpty() || m_lines.size() == 1 ? value : line.label + ": " + value);
    const QString where = !cursor         ? QString()
                          : m_axis.isTime ? clockText(*cursor)
                                          : m_axis.unit + ' ' + countText(std::llround(*cursor));
    setNote(values.isEmpty() || (!cursor && values.size() > 2)
                ? QString()
                : (cursor ? where + "  ·  " : QString()) + values.join("  ·  "));
    // The heading has no room for many runs.
    if (cursor && values.size() > 2 && m_plot->underMouse())
        showToolTip(m_plot, m_plot->mapFromGlobal(QCursor::pos()), QStringList{where} + values);
}

const Curve* findCurve(const std::vector<Curve>& curves, std::string_view name) {
    const auto found = std::ranges::find(curves, name, &Curve::name);
    return found == curves.end() ? nullptr : &*found;
}

QWidget* makeFollowButton(StepAxis& axis) {
    auto* button = named("follow", makeButton(QObject::tr("Show All Steps"), [&axis] { axis.follow(); }, "link"));
    button->hide();
    QObject::connect(&axis, &StepAxis::rangeChanged, button, [button, &axis] { button->setHidden(axis.following()); });
    return button;
}

} // namespace shardscope
