#include "views/common/plot.h"

#include "engine/support/error.h"
#include "views/common/export.h"
#include "views/common/theme.h"
#include "views/common/widgets.h"

#include <QApplication>
#include <QClipboard>
#include <QFileDialog>
#include <QMenu>
#include <QMessageBox>

namespace shardscope {
namespace {

/// Lets a plot draw on one of its layers.
class Overlay : public QCPLayerable {
public:
    Overlay(QCustomPlot* plot, const char* layer, std::function<void(QCPPainter&)> paint)
        : QCPLayerable(plot, layer), m_paint(std::move(paint)) {}

private:
    void applyDefaultAntialiasingHint(QCPPainter* painter) const override { painter->setAntialiasing(false); }
    void draw(QCPPainter* painter) override { m_paint(*painter); }

    std::function<void(QCPPainter&)> m_paint;
};

void styleAxis(QCPAxis& axis) {
    const Theme& t = theme();
    axis.setBasePen(axis.orientation() == Qt::Horizontal ? QPen(t.border) : QPen(Qt::NoPen));
    axis.setTickPen(Qt::NoPen);
    axis.setSubTickPen(Qt::NoPen);
    axis.setTickLabelColor(t.muted);
    axis.setTickLabelFont(smallFont());
    axis.setLabelColor(t.muted);
    axis.setLabelFont(smallFont());
    axis.grid()->setPen(QPen(t.subtle));
    axis.grid()->setZeroLinePen(QPen(t.border));
}

} // namespace

Plot::Plot(QWidget* parent) : QCustomPlot(parent) {
    setLocale(QLocale::c());
    setMinimumSize(120, 80);
    axisRect()->setMinimumMargins({4, 6, 10, 4});
    restyle();
}

void Plot::restyle() {
    const Theme& t = theme();
    m_dark = t.dark;
    setBackground(t.surface);
    for (QCPLayoutElement* element : plotLayout()->elements(true)) {
        if (auto* rect = qobject_cast<QCPAxisRect*>(element))
            for (QCPAxis* axis : rect->axes())
                styleAxis(*axis);
        if (auto* scale = qobject_cast<QCPColorScale*>(element))
            styleAxis(*scale->axis());
    }
    if (legend) {
        QColor veil = t.surface;
        veil.setAlpha(215);
        legend->setBrush(veil);
        legend->setBorderPen(Qt::NoPen);
        legend->setTextColor(t.text);
        legend->setFont(smallFont());
        legend->setIconSize(16, 10);
        legend->setRowSpacing(0);
    }
}

void Plot::drawOnLayer(const char* layer, std::function<void(QCPPainter&)> paint) {
    new Overlay(this, layer, std::move(paint));
}

void Plot::paintEvent(QPaintEvent* event) {
    if (!isDrawingVectors())
        return QCustomPlot::paintEvent(event);
    QCPPainter painter(this);
    painter.setMode(QCPPainter::pmVectorized);
    toPainter(&painter, width(), height());
}

void Plot::changeEvent(QEvent* event) {
    if (event->type() == QEvent::StyleChange && m_dark != theme().dark) {
        restyle();
        if (onThemeChanged)
            onThemeChanged();
        replotSoon();
    }
    QCustomPlot::changeEvent(event);
}

void Plot::contextMenuEvent(QContextMenuEvent* event) {
    QMenu menu;
    menu.addAction(tr("Copy Picture"), [this] { QApplication::clipboard()->setPixmap(toPixmap(0, 0, 2)); });
    menu.addAction(tr("Save Picture…"), [this] {
        const QString path =
            QFileDialog::getSaveFileName(this, tr("Save Picture"), "plot.png", tr("Pictures (*.png *.pdf *.svg)"));
        try {
            if (!path.isEmpty())
                savePicture(*this, path);
        } catch (const Error& error) {
            QMessageBox::warning(this, tr("Save Picture"), Qt::convertFromPlainText(errorText(error)));
        }
    });
    menu.exec(event->globalPos());
}

void labelPositions(QCPAxis& axis, Index count, Index most, const std::function<QString(Index)>& text) {
    const auto ticker = QSharedPointer<QCPAxisTickerText>::create();
    for (Index at = 0; at < count; at += ceilDiv(count, most))
        ticker->addTick(static_cast<double>(at), text(at));
    axis.setTicker(ticker);
    axis.setRange(-0.5, static_cast<double>(std::max<Index>(count, 1)) - 0.5);
}

} // namespace shardscope
