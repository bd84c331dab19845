#include "views/common/zoom_view.h"

#include "views/common/theme.h"
#include "views/common/widgets.h"

#include <QApplication>
#include <QPainter>
#include <QWheelEvent>

#include <cmath>

namespace shardscope {
namespace {

/// Returns the least of 1, 2 and 5 times a power of ten that reaches `least`, and never less than 1.
double roundStep(double least) {
    const double power = std::pow(10, std::floor(std::log10(std::max(least, 1.0))));
    for (const double factor : {1, 2, 5})
        if (power * factor >= least)
            return power * factor;
    return power * 10;
}

} // namespace

QLayout* zoomButtons(ZoomView& view) {
    const auto button = [](const char* name, const QString& text, const QString& tip, std::function<void()> onClick) {
        QPushButton* made = named(name, makeButton(text, std::move(onClick)));
        made->setToolTip(tip);
        return made;
    };
    return row(
        {button("zoom_out", "−", QObject::tr("Zoom out (−)"), [&view] { view.zoom(0.5); }),
         button("zoom_in", "+", QObject::tr("Zoom in (+)"), [&view] { view.zoom(2); }),
         button("zoom_fit", QObject::tr("Fit"), QObject::tr("Show all (Escape)"), [&view] { view.resetView(); })},
        4);
}

ZoomView::ZoomView() {
    setFocusPolicy(Qt::StrongFocus);
    setMouseTracking(true);
    setMinimumSize(240, 120);
    setSizePolicy(QSizePolicy::Expanding, QSizePolicy::Expanding);
}

void ZoomView::setWorld(QSizeF size, QSizeF closest, QRectF home) {
    m_world = size.expandedTo({1, 1});
    m_closest = closest.boundedTo(m_world);
    m_home = home.isEmpty() ? QRectF({}, m_world) : home;
    resetView();
}

void ZoomView::setFrame(QMargins margins, double maxUnitHeight) {
    m_margins = margins;
    m_maxUnitHeight = maxUnitHeight;
}

QSizeF ZoomView::allowed(QSizeF size) const {
    return size.expandedTo(m_closest).boundedTo(m_world);
}

void ZoomView::setView(QRectF view) {
    const QSizeF size = allowed(view.size());
    m_view = {std::clamp(view.center().x() - size.width() / 2, 0.0, m_world.width() - size.width()),
              std::clamp(view.center().y() - size.height() / 2, 0.0, m_world.height() - size.height()), size.width(),
              size.height()};
    update();
    if (onViewChanged)
        onViewChanged();
}

void ZoomView::zoomAbout(QPointF fixed, double horizontal, double vertical) {
    const QSizeF size = allowed({m_view.width() / horizontal, m_view.height() / vertical});
    const QPointF offset = fixed - m_view.topLeft();
    setView({fixed - QPointF(offset.x() * size.width() / m_view.width(), offset.y() * size.height() / m_view.height()),
             size});
}

QRectF ZoomView::plotArea() const {
    QRectF area = rect().marginsRemoved(m_margins);
    area.setHeight(std::min(area.height(), std::ceil(m_view.height() * m_maxUnitHeight)));
    area.setSize(area.size().expandedTo({1, 1}));
    return area;
}

QPointF ZoomView::toPixel(QPointF point) const {
    const QRectF area = plotArea();
    return {area.left() + (point.x() - m_view.left()) * area.width() / m_view.width(),
            area.top() + (point.y() - m_view.top()) * area.height() / m_view.height()};
}

QPointF ZoomView::toWorld(QPointF pixel) const {
    const QRectF area = plotArea();
    return {m_view.left() + (pixel.x() - area.left()) * m_view.width() / area.width(),
            m_view.top() + (pixel.y() - area.top()) * m_view.height() / area.height()};
}

QRectF ZoomView::toPixel(const QRectF& area, double least) const {
    QRectF pixels(toPixel(area.topLeft()), toPixel(area.bottomRight()));
    const double wider = std::max(0.0, least - pixels.width()) / 2;
    const double taller = std::max(0.0, least - pixels.height()) / 2;
    return pixels.adjusted(-wider, -taller, wider, taller) & plotArea().adjusted(-200, -200, 200, 200);
}

void ZoomView::drawBottomAxis(QPainter& painter, double step, double offset,
                              const std::function<QString(double)>& label) const {
    const QRectF area = plotArea();
    painter.setFont(smallFont());
    for (double tick = std::ceil((m_view.left() - offset) / step) * step; tick + offset <= m_view.right();
         tick += step) {
        const double x = std::floor(toPixel(QPointF(tick + offset, 0)).x());
        painter.fillRect(QRectF(x, area.bottom() + 2, 1, 4), theme().border);
        const QString text = label(tick);
        const double textWidth = painter.fontMetrics().horizontalAdvance(text);
        painter.setPen(theme().muted);
        if (x + textWidth / 2 <= width())
            painter.drawText(QPointF(x - textWidth / 2, area.bottom() + 18), text);
    }
}

void ZoomView::drawMatrixAxes(QPainter& painter) const {
    const QRectF area = plotArea();
    const auto label = [](double index) { return QString::number(static_cast<qlonglong>(index)); };
    drawBottomAxis(painter, roundStep(m_view.width() * 70 / area.width()), 0.5, label);
    const double step = roundStep(m_view.height() * 30 / area.height());
    for (double tick = std::ceil((m_view.top() - 0.5) / step) * step;
         m_world.height() > 1 && tick + 0.5 <= m_view.bottom(); tick += step) {
        const double y = std::floor(toPixel(QPointF(0, tick + 0.5)).y());
        painter.fillRect(QRectF(area.left() - 6, y, 4, 1), theme().border);
        painter.drawText(QRectF(0, y - 8, area.left() - 9, 16), Qt::AlignRight | Qt::AlignVCenter, label(tick));
    }
}

void ZoomView::wheelEvent(QWheelEvent* event) {
    const double factor = std::pow(1.3, (event->angleDelta().y() + event->angleDelta().x()) / 120.0);
    zoomAbout(toWorld(event->position()), event->modifiers() & Qt::ControlModifier ? 1 : factor,
              event->modifiers() & Qt::ShiftModifier ? 1 : factor);
}

void ZoomView::mousePressEvent(QMouseEvent* event) {
    if (event->button() == Qt::LeftButton)
        m_grip = event->position();
    m_dragged = false;
}

void ZoomView::mouseMoveEvent(QMouseEvent* event) {
    if (!m_grip) {
        if (onHover)
            onHover(plotArea().contains(event->position()) ? std::optional(toWorld(event->position())) : std::nullopt);
    } else if (m_dragged || (event->position() - *m_grip).manhattanLength() >= QApplication::startDragDistance()) {
        m_dragged = true;
        setCursor(Qt::ClosedHandCursor);
        setView(m_view.translated(toWorld(*m_grip) - toWorld(event->position())));
        m_grip = event->position();
    }
}

void ZoomView::mouseReleaseEvent(QMouseEvent* event) {
    unsetCursor();
    if (std::exchange(m_grip, {}) && !m_dragged && onClick && plotArea().contains(event->position()))
        onClick(toWorld(event->position()));
}

void ZoomView::mouseDoubleClickEvent(QMouseEvent* event) {
    if (onDoubleClick && plotArea().contains(event->position()))
        onDoubleClick(toWorld(event->position()));
}

void ZoomView::leaveEvent(QEvent*) {
    if (onHover)
        onHover({});
}

void ZoomView::keyPressEvent(QKeyEvent* event) {
    const int key = event->key();
    const int right = (key == Qt::Key_Right) - (key == Qt::Key_Left);
    const int down = (key == Qt::Key_Down) - (key == Qt::Key_Up);
    if (right != 0 || down != 0)
        setView(m_view.translated(right * m_view.width() / 8, down * m_view.height() / 8));
    else if (key == Qt::Key_Plus || key == Qt::Key_Equal || key == Qt::Key_Minus)
        zoom(key == Qt::Key_Minus ? 0.5 : 2);
    else if (key == Qt::Key_Escape)
        resetView();
    else
        QWidget::keyPressEvent(event);
}

void ZoomView::resizeEvent(QResizeEvent*) {
    setView(m_view);
}

} // namespace shardscope
