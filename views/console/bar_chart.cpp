#include "views/console/bar_chart.h"

#include "views/common/theme.h"
#include "views/common/widgets.h"

#include <QHelpEvent>
#include <QPainter>

#include <cmath>
#include <numeric>

namespace shardscope {
namespace {

constexpr int keyLineHeight = 18;
constexpr int roomyRow = 24;
constexpr int tightRow = 14;

double sumOf(const BarChart::Row& row) {
    return std::reduce(row.values.begin(), row.values.end());
}

} // namespace

BarChart::BarChart(const QString& name, Format format) : m_format(std::move(format)) {
    setObjectName(name);
}

void BarChart::setRows(QStringList parts, std::vector<Row> rows, QString placeholder) {
    m_parts = std::move(parts);
    m_rows = std::move(rows);
    m_placeholder = std::move(placeholder);
    updateGeometry();
    update();
}

QSize BarChart::sizeHint() const {
    return {280, drawKey(nullptr) + roomyRow * std::clamp(static_cast<int>(m_rows.size()), 2, 9)};
}

QSize BarChart::minimumSizeHint() const {
    return {160, drawKey(nullptr) + tightRow * std::clamp(static_cast<int>(m_rows.size()), 2, 4)};
}

int BarChart::drawKey(QPainter* painter) const {
    if (m_parts.size() < 2 || m_parts.size() > 8 || m_rows.empty())
        return 0;
    const QFontMetrics metrics(smallFont());
    QPoint at;
    for (int part = 0; part < m_parts.size(); ++part) {
        const int length = 14 + metrics.horizontalAdvance(m_parts[part]);
        if (at.x() > 0 && at.x() + length > width())
            at = {0, at.y() + keyLineHeight};
        if (painter) {
            painter->drawPixmap(at + QPoint(0, 2), swatchOf(theme().series(part)));
            painter->drawText(QRect(at + QPoint(14, 0), QSize(length, 14)), Qt::AlignVCenter, m_parts[part]);
        }
        at.rx() += length + 10;
    }
    return at.y() + keyLineHeight + 4;
}

int BarChart::rowHeight() const {
    return std::clamp((height() - drawKey(nullptr)) / std::max(1, static_cast<int>(m_rows.size())), tightRow, roomyRow);
}

int BarChart::shownRows() const {
    const int fitting = std::max(1, (height() - drawKey(nullptr)) / rowHeight());
    return fitting >= std::ssize(m_rows) ? static_cast<int>(m_rows.size()) : fitting - 1;
}

QString BarChart::noteOf(const Row& row) const {
    return row.note.isEmpty() ? m_format(sumOf(row)) : row.note;
}

void BarChart::paintEvent(QPaintEvent*) {
    QPainter painter(this);
    if (m_rows.empty())
        return drawPlaceholder(painter, rect(), m_placeholder);
    painter.setRenderHint(QPainter::Antialiasing);
    painter.setFont(smallFont());
    painter.setPen(theme().muted);
    int y = drawKey(&painter);
    const QFontMetrics metrics(smallFont(true));
    const std::span<const Row> shown(m_rows.data(), static_cast<std::size_t>(shownRows()));
    double longest = 0;
    int labelWidth = 0;
    int noteWidth = 0;
    for (const Row& row : shown) {
        longest = std::max(longest, sumOf(row));
        labelWidth = std::max(labelWidth, metrics.horizontalAdvance(row.label) + 8);
        noteWidth = std::max(noteWidth, metrics.horizontalAdvance(noteOf(row)) + 8);
    }
    const int line = rowHeight();
    for (const Row& row : shown) {
        const QRect area(0, y, width(), line);
        painter.setFont(smallFont(row.emphasized));
        painter.setPen(row.pale ? theme().muted : theme().text);
        painter.drawText(area, Qt::AlignVCenter, row.label);
        painter.drawText(area, Qt::AlignVCenter | Qt::AlignRight, noteOf(row));
        painter.setPen(Qt::NoPen);
        double x = labelWidth;
        for (int part = 0; const double value : row.values) {
            const double length = longest > 0 ? value / longest * (width() - labelWidth - noteWidth) : 0;
            painter.setBrush(theme().tint(theme().series(part++), row.pale ? 0.45 : 1));
            if (length > 0 && std::isfinite(length))
                painter.drawRoundedRect(QRectF(x, y + line * 0.2, std::max(length - 1, 0.6), line * 0.6), 2, 2);
            x += length;
        }
        y += line;
    }
    painter.setPen(theme().muted);
    if (shown.size() < m_rows.size())
        painter.drawText(QRect(0, y, width(), line), Qt::AlignVCenter,
                         tr("and %1 more").arg(m_rows.size() - shown.size()));
}

bool BarChart::event(QEvent* event) {
    if (event->type() != QEvent::ToolTip)
        return QWidget::event(event);
    const auto& help = static_cast<const QHelpEvent&>(*event);
    const int y = help.y() - drawKey(nullptr);
    QStringList lines;
    if (y >= 0 && y / rowHeight() < shownRows()) {
        const Row& row = m_rows[static_cast<std::size_t>(y / rowHeight())];
        lines << row.label;
        for (qsizetype part = 0; part < std::min<qsizetype>(std::ssize(row.values), 32); ++part)
            lines << m_parts.value(part) + ": " + m_format(row.values[static_cast<std::size_t>(part)]);
    }
    showToolTip(this, help.pos(), lines);
    return true;
}

QString bytesLabel(double bytes) {
    return std::abs(bytes) < 9e18 ? bytesText(std::llround(bytes)) : numberText(bytes);
}

QStringList memoryParts() {
    return {QObject::tr("weights"), QObject::tr("gradients"), QObject::tr("optimizer"), QObject::tr("buffers"),
            QObject::tr("activations")};
}

std::optional<Index> peakOf(const std::vector<PhaseMemory>& phases, std::string_view phase) {
    std::optional<Index> peak;
    for (const PhaseMemory& each : phases)
        if (phase.empty() ? each.phase != "save" : each.phase == phase)
            peak = std::max(peak.value_or(0), each.bytes);
    return peak;
}

} // namespace shardscope
