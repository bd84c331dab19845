#include "views/conversion/flow_view.h"

#include "views/common/theme.h"

#include <QMouseEvent>
#include <QPainter>
#include <QPainterPath>

namespace shardscope {
namespace {

constexpr double titleHeight = 32;
constexpr double labelWidth = 96;
constexpr double maxPitch = 96;

QString ranksText(const FlowBand& band) {
    return band.rankEnd - band.rankBegin == 1 ? QObject::tr("rank %1").arg(band.rankBegin)
                                              : QObject::tr("ranks %1–%2").arg(band.rankBegin).arg(band.rankEnd - 1);
}

Index lengthOf(const FlowBand& band) {
    return band.strip.edges.empty() ? 0 : band.strip.edges.back();
}

} // namespace

FlowView::FlowView() {
    setObjectName("flow");
    setAccessibleName(tr("Flow between ranks"));
    setMouseTracking(true);
    setMinimumSize(420, 140);
    setSizePolicy(QSizePolicy::Expanding, QSizePolicy::Expanding);
}

void FlowView::setFlow(PlanFlowReply flow, const QString& sourceTitle, const QString& targetTitle) {
    m_flow = std::move(flow);
    m_titles = {sourceTitle, targetTitle};
    m_hovered.reset();
    update();
}

void FlowView::setMessage(const QString& text) {
    m_message = text;
    setFlow({}, {}, {});
}

void FlowView::setColours(MapColours colours) {
    m_colours = std::move(colours);
    update();
}

QRectF FlowView::areaOf(Side side, int band) const {
    const auto count = static_cast<double>(bandsOf(side).size());
    const double room = height() - titleHeight;
    const double pitch = std::min(room / count, maxPitch);
    const double gap = std::min(pitch / 4, 18.0);
    const double length = std::round((width() - 2 * labelWidth) * 0.34);
    return {side == Source ? labelWidth : width() - labelWidth - length,
            std::round(titleHeight + (room - pitch * count + gap) / 2 + pitch * band), length, std::round(pitch - gap)};
}

void FlowView::paintEvent(QPaintEvent*) {
    QPainter painter(this);
    if (m_flow.sources.empty())
        return drawPlaceholder(painter, rect(), m_message);
    Index longest = 1;
    for (const Side side : {Source, Target})
        for (const FlowBand& band : bandsOf(side))
            longest = std::max(longest, lengthOf(band));
    for (const Side side : {Source, Target}) {
        painter.setFont(smallFont(true));
        painter.setPen(theme().muted);
        const QRectF first = areaOf(side, 0);
        const double half = width() / 2.0 - 6;
        const double room = std::min(half, first.width() + 2 * labelWidth);
        painter.drawText(QRectF(side == Source ? 0 : width() - room, 0, room, titleHeight + 2),
                         Qt::AlignHCenter | Qt::TextWordWrap, m_titles[side]);
        for (int band = 0; band < std::ssize(bandsOf(side)); ++band)
            drawBand(painter, side, band, longest);
    }
    drawRibbons(painter);
}

void FlowView::drawBand(QPainter& painter, Side side, int number, Index longest) const {
    const FlowBand& band = bandsOf(side)[number];
    const QRectF area = areaOf(side, number);
    QImage line(qRound(area.width() * devicePixelRatioF()), 1, QImage::Format_RGB32);
    line.fill(theme().window);
    // Both sides have one scale, and touch the ribbons.
    const double start = side == Source ? static_cast<double>(lengthOf(band) - longest) : 0;
    m_colours.paint(band.strip, start, line.width() / static_cast<double>(longest),
                    {reinterpret_cast<QRgb*>(line.bits()), static_cast<std::size_t>(line.width())});
    painter.drawImage(area, line);

    const QRectF label(side == Source ? 0 : area.right() + 10, area.center().y() - 15, labelWidth - 10, 30);
    const int alignment = side == Source ? Qt::AlignRight : Qt::AlignLeft;
    const bool roomy = area.height() >= 26;
    painter.setFont(smallFont(roomy));
    painter.setPen(m_hovered == std::pair(side, number) ? theme().accent : theme().text);
    painter.drawText(label, alignment | (roomy ? Qt::AlignTop : Qt::AlignVCenter), ranksText(band));
    painter.setFont(smallFont());
    painter.setPen(theme().muted);
    if (roomy)
        painter.drawText(label, alignment | Qt::AlignBottom, bytesText(band.bytes));
}

void FlowView::drawRibbons(QPainter& painter) const {
    std::array<std::vector<double>, 2> totals{std::vector<double>(m_flow.sources.size()),
                                              std::vector<double>(m_flow.targets.size())};
    auto used = totals;
    for (const BandFlow& flow : m_flow.flows) {
        totals[Source][flow.source] += static_cast<double>(flow.bytes);
        totals[Target][flow.target] += static_cast<double>(flow.bytes);
    }
    painter.setRenderHint(QPainter::Antialiasing);
    for (const BandFlow& flow : m_flow.flows) {
        const auto edgeAt = [&](Side side, int band) {
            const QRectF area = areaOf(side, band);
            const double x = side == Source ? area.right() + 3 : area.left() - 3;
            const auto y = [&] {
                return area.top() + area.height() * used[side][band] / std::max(totals[side][band], 1.0);
            };
            const double top = y();
            used[side][band] += static_cast<double>(flow.bytes);
            return QLineF(x, top, x, std::max(y(), top + 0.5));
        };
        const QLineF from = edgeAt(Source, flow.source);
        const QLineF to = edgeAt(Target, flow.target);
        const double middle = (from.x1() + to.x1()) / 2;
        QPainterPath ribbon(from.p1());
        ribbon.cubicTo({middle, from.y1()}, {middle, to.y1()}, to.p1());
        ribbon.lineTo(to.p2());
        ribbon.cubicTo({middle, to.y2()}, {middle, from.y2()}, from.p2());
        const bool lit = m_hovered == std::pair(Source, flow.source) || m_hovered == std::pair(Target, flow.target);
        QColor colour = theme().accent;
        colour.setAlpha(lit ? 170 : m_hovered ? 22 : 62);
        painter.fillPath(ribbon, colour);
    }
}

QStringList FlowView::linesAbout(Side side, int band) const {
    QStringList lines{ranksText(bandsOf(side)[band]) + ", " + bytesText(bandsOf(side)[band].bytes)};
    for (const BandFlow& flow : m_flow.flows) {
        if (side == Source && flow.source == band)
            lines << tr("%1 to %2").arg(bytesText(flow.bytes), ranksText(m_flow.targets[flow.target]));
        if (side == Target && flow.target == band)
            lines << tr("%1 from %2").arg(bytesText(flow.bytes), ranksText(m_flow.sources[flow.source]));
    }
    return lines;
}

void FlowView::mouseMoveEvent(QMouseEvent* event) {
    m_hovered.reset();
    for (const Side side : {Source, Target})
        for (int band = 0; band < std::ssize(bandsOf(side)); ++band)
            if (areaOf(side, band).contains(event->position()))
                m_hovered = {side, band};
    showToolTip(this, event->position(), m_hovered ? linesAbout(m_hovered->first, m_hovered->second) : QStringList());
    update();
}

void FlowView::leaveEvent(QEvent*) {
    m_hovered.reset();
    update();
}

} // namespace shardscope
