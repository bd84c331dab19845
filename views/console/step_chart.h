#pragma once

// These plots over a run's steps share one axis. This header includes QCustomPlot.

#include "engine/messages/runs.h"
#include "views/common/plot.h"
#include "views/common/widgets.h"

namespace shardscope {

struct StepMark {
    enum Kind { Checkpoint, Damaged, Resume, Freeze, Alert, Picked };
    Kind kind;
    Index step;
    /// Only a checkpoint's mark has a path.
    std::string path = {};
};

/// What the plots of a page share: the visible steps, the cursor and the marks.
class StepAxis : public QObject {
    Q_OBJECT
public:
    /// While the axis follows, its range is the entire run, and grows with it.
    void setExtent(Index first, Index last);
    void moveTo(QCPRange range);
    void follow();
    bool following() const { return m_following; }
    QCPRange range() const { return m_range; }
    /// Returns the window to ask for, with half a plot to spare on each side for panning.
    StepWindow window(int pixels) const;

    void setCursor(std::optional<double> step);
    std::optional<double> cursor() const { return m_cursor; }

    std::vector<StepMark> marks;
    /// The unit is "step", "sample" or "token", unless the axis counts seconds.
    QString unit = tr("step");
    bool isTime = false;

signals:
    void rangeChanged();
    /// The user has moved the range, so other data is needed.
    void moved();
    void cursorMoved();
    void checkpointClicked(const std::string& path);
    /// A click beside any checkpoint may have meant any place within `reach` of this one.
    void clicked(double place, double reach);

private:
    QCPRange m_extent{0, 10};
    QCPRange m_range{0, 10};
    bool m_following = true;
    std::optional<double> m_cursor;
};

/// Dragging pans, the wheel zooms, a double click shows all again, and a click on a checkpoint's mark opens it.
class StepPlot : public Plot {
public:
    explicit StepPlot(StepAxis& axis);
    QPointF positionOf(const StepMark& mark) const;

    /// These steps have a NaN or an infinity, and get a cross at the top.
    std::vector<Index> nonFinite;
    bool showsCheckpoints = false;
    bool labelsMarks = false;
    QString placeholder;
    /// This is called before each replot for a new range.
    std::function<void()> onRangeChanged;

protected:
    void wheelEvent(QWheelEvent* event) override;
    void mouseMoveEvent(QMouseEvent* event) override;
    void mouseReleaseEvent(QMouseEvent* event) override;
    void mouseDoubleClickEvent(QMouseEvent* event) override;
    void leaveEvent(QEvent* event) override;

private:
    void drawMarks(QCPPainter& painter) const;
    void drawAlerts(QCPPainter& painter) const;
    void drawCursor(QCPPainter& painter) const;
    const StepMark* checkpointAt(QPointF position) const;

    StepAxis& m_axis;
    bool m_syncing = false;
    /// A click counts only once it has not become a double click.
    std::pair<double, double> m_click;
    bool m_doubleClicked = false;
    Delay m_clickDelay{std::min(250, QApplication::doubleClickInterval()),
                       [this] { emit m_axis.clicked(m_click.first, m_click.second); }};
};

struct ChartLine {
    Curve curve;
    QString label;
    /// This indexes Theme::series.
    int colour = 0;
    Qt::PenStyle style = Qt::SolidLine;
    bool dots = false;
    /// The label also names the line's value under the cursor.
    bool inLegend = true;
};

/// A card with curves. Its note gives their values under the cursor, or else the last.
class StepChart : public Card {
public:
    enum Unit { Plain, Bytes, Percent };
    /// With `fromZero`, the value axis starts there.
    StepChart(StepAxis& axis, const QString& name, const QString& title, Unit unit = Plain, bool fromZero = false);

    void setLines(std::vector<ChartLine> lines, const QString& placeholder = {});
    const std::vector<ChartLine>& lines() const { return m_lines; }
    StepPlot& plot() const { return *m_plot; }
    /// This takes effect with the next setLines().
    void setLogScale(bool log);

private:
    void rebuild();
    void fitValues();
    void showValues();
    QString valueOf(const ChartLine& line) const;

    StepAxis& m_axis;
    Unit m_unit;
    bool m_fromZero;
    StepPlot* m_plot;
    std::vector<ChartLine> m_lines;
};

const Curve* findCurve(const std::vector<Curve>& curves, std::string_view name);

/// The button is visible only while the axis does not follow the run.
QWidget* makeFollowButton(StepAxis& axis);

} // namespace shardscope
