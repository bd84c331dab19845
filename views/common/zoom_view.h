#pragma once

#include <QWidget>

#include <functional>
#include <optional>

namespace shardscope {

/// A picture that the wheel and the plus and minus keys zoom, that dragging and the arrow keys move, and that Escape
/// resets. Shift keeps the wheel to the horizontal axis, and Ctrl to the vertical one.
class ZoomView : public QWidget {
public:
    ZoomView();

    /// Shows `home`, or else all. `closest` is the least that a view spans.
    void setWorld(QSizeF size, QSizeF closest, QRectF home = {});
    QSizeF world() const { return m_world; }
    const QRectF& view() const { return m_view; }
    void setView(QRectF view);
    void resetView() { setView(m_home); }
    /// A factor above 1 comes closer.
    void zoom(double factor) { zoomAbout(m_view.center(), factor, factor); }

    QRectF plotArea() const;
    QPointF toPixel(QPointF point) const;
    QPointF toWorld(QPointF pixel) const;
    /// The result is at least `least` pixels each way, and is cut off a little outside the plot.
    QRectF toPixel(const QRectF& area, double least = 0) const;

    std::function<void()> onViewChanged;
    /// The points are in world coordinates.
    std::function<void(QPointF)> onClick;
    std::function<void(QPointF)> onDoubleClick;
    /// This gets no point once the pointer has left the plot.
    std::function<void(std::optional<QPointF>)> onHover;

protected:
    /// Sets the room for the axes, and the most pixels that one unit of height may take.
    void setFrame(QMargins margins, double maxUnitHeight);
    /// Labels the horizontal axis at multiples of `step`.
    void drawBottomAxis(QPainter& painter, double step, double offset,
                        const std::function<QString(double)>& label) const;

    /// Numbers the rows and columns of a world of cells.
    void drawMatrixAxes(QPainter& painter) const;

    void wheelEvent(QWheelEvent* event) override;
    void mousePressEvent(QMouseEvent* event) override;
    void mouseMoveEvent(QMouseEvent* event) override;
    void mouseReleaseEvent(QMouseEvent* event) override;
    void mouseDoubleClickEvent(QMouseEvent* event) override;
    void leaveEvent(QEvent* event) override;
    void keyPressEvent(QKeyEvent* event) override;
    void resizeEvent(QResizeEvent* event) override;

private:
    void zoomAbout(QPointF fixed, double horizontal, double vertical);
    QSizeF allowed(QSizeF size) const;

    QSizeF m_world{1, 1};
    QSizeF m_closest{1, 1};
    QRectF m_home{0, 0, 1, 1};
    QRectF m_view{0, 0, 1, 1};
    QMargins m_margins;
    double m_maxUnitHeight = 1e9;
    std::optional<QPointF> m_grip;
    bool m_dragged = false;
};

/// Makes buttons that zoom in, zoom out and show all.
QLayout* zoomButtons(ZoomView& view);

} // namespace shardscope
