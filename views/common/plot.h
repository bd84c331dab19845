#pragma once

// This header is slow to parse: include it in .cpp files only.

#include "engine/support/arithmetic.h"

#include <qcustomplot.h>

namespace shardscope {

/// A QCustomPlot in the theme's colours. Its context menu copies it, or saves it as PNG, PDF or SVG.
class Plot : public QCustomPlot {
public:
    explicit Plot(QWidget* parent = nullptr);

    /// Styles the background, the legend and all axes; call it again after adding axes.
    void restyle();
    /// A change of theme calls this before the replot, to set the colours of graphs and items.
    std::function<void()> onThemeChanged;
    /// Replots once, however often it is called before the event loop runs.
    void replotSoon() { replot(rpQueuedReplot); }
    /// Has `paint` called whenever that layer is drawn.
    void drawOnLayer(const char* layer, std::function<void(QCPPainter&)> paint);

protected:
    void paintEvent(QPaintEvent* event) override;
    void changeEvent(QEvent* event) override;
    void contextMenuEvent(QContextMenuEvent* event) override;

private:
    bool m_dark = false;
};

/// Labels at most `most` of the positions from 0 to `count`, and shows them all.
void labelPositions(QCPAxis& axis, Index count, Index most, const std::function<QString(Index)>& text);

} // namespace shardscope
