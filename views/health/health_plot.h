#pragma once

#include "engine/messages/health.h"
#include "views/console/step_chart.h"

namespace shardscope {

/// A health map on the step axis. A pixel that stands for several layers shows the worst of them.
class HealthPlot : public StepPlot {
public:
    /// `map` outlives it; call refresh() when that changes.
    HealthPlot(StepAxis& axis, const HealthMap& map);
    void refresh();

protected:
    void mouseMoveEvent(QMouseEvent* event) override;
    void resizeEvent(QResizeEvent* event) override;

private:
    void drawCells(QCPPainter& painter) const;

    const HealthMap& m_map;
};

/// Calm is close to the surface, so that only trouble stands out. What is not checked has no colour.
QRgb colourOfLevel(int level);

} // namespace shardscope
