#pragma once

#include "views/inspector/map_colours.h"

namespace shardscope {

/// The source's ranks beside the target's, with a ribbon for the bytes that pass between each pair.
class FlowView : public QWidget {
public:
    FlowView();

    void setFlow(PlanFlowReply flow, const QString& sourceTitle, const QString& targetTitle);
    void setMessage(const QString& text);
    const PlanFlowReply& flow() const { return m_flow; }
    void setColours(MapColours colours);

protected:
    void paintEvent(QPaintEvent* event) override;
    void mouseMoveEvent(QMouseEvent* event) override;
    void leaveEvent(QEvent* event) override;

private:
    enum Side { Source, Target };
    const std::vector<FlowBand>& bandsOf(Side side) const { return side == Source ? m_flow.sources : m_flow.targets; }
    QRectF areaOf(Side side, int band) const;
    void drawBand(QPainter& painter, Side side, int band, Index longest) const;
    void drawRibbons(QPainter& painter) const;
    QStringList linesAbout(Side side, int band) const;

    PlanFlowReply m_flow;
    std::array<QString, 2> m_titles;
    QString m_message;
    MapColours m_colours;
    std::optional<std::pair<Side, int>> m_hovered;
};

} // namespace shardscope
