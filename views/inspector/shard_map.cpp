#include "views/inspector/shard_map.h"

#include "views/common/theme.h"

#include <QPainter>

#include <cmath>

namespace shardscope {
namespace {

constexpr double maxPitch = 168;
/// From these heights of a row on, there is room for file names above its bar, and for roles below.
constexpr double pitchForFiles = 44;
constexpr double pitchForRoles = 72;
constexpr double pixelsPerStrip = 4;
constexpr double pixelsPerColumn = 2;

QRectF worldAreaOf(const PieceInfo& piece) {
    return {static_cast<double>(piece.begin), static_cast<double>(piece.row),
            static_cast<double>(piece.end - piece.begin), 1};
}

std::vector<QRectF> worldAreasOf(std::span<const PieceInfo> pieces) {
    std::vector<QRectF> areas;
    for (const PieceInfo& piece : pieces)
        areas.push_back(worldAreaOf(piece));
    return areas;
}

const MapStrip* stripOfRow(const ShardMapReply& strips, int row) {
    const int index = (row - strips.rowBegin) / strips.rowsPerStrip;
    return row >= strips.rowBegin && index < std::ssize(strips.strips) ? &strips.strips[index] : nullptr;
}

void drawElided(QPainter& painter, const QRectF& area, int alignment, const QString& text) {
    painter.drawText(area, alignment | Qt::TextSingleLine,
                     painter.fontMetrics().elidedText(text, Qt::ElideMiddle, static_cast<int>(area.width())));
}

} // namespace

ShardMap::ShardMap(std::function<const CatalogReply&()> catalog) : m_catalog(std::move(catalog)) {
    setObjectName("shard_map");
    setAccessibleName(tr("Shard map"));
    setAttribute(Qt::WA_OpaquePaintEvent);
}

void ShardMap::setRows(ShardRowsReply rows) {
    m_rows = std::move(rows);
    m_backdrop = m_detail = {};
    m_names.clear();
    update();
    if (m_rows.rows.empty())
        return;
    std::vector<Index> lengths;
    for (const MapRow& row : m_rows.rows)
        lengths.push_back(row.bytes);
    std::ranges::sort(lengths);
    const QSizeF size(static_cast<double>(lengths.back()), static_cast<double>(lengths.size()));
    const bool byFile = !m_rows.rows.front().file.empty();
    // A few files have their names above them.
    setFrame({byFile ? (lengths.size() > 6 ? 230 : 16) : lengths.size() > 1000 ? 92 : 76, 2, 12, 24}, maxPitch);
    // Rank 0 of a large ZeRO run also holds the entire model, which would leave the others a sliver each.
    const auto usual = static_cast<double>(lengths[lengths.size() / 2]);
    const bool lopsided = !byFile && usual > 0 && size.width() > 4 * usual;
    if (size != world())
        setWorld(size, {32, 4}, {0, 0, lopsided ? 1.25 * usual : size.width(), size.height()});
}

void ShardMap::setMessage(const QString& text) {
    m_message = text;
    update();
}

ShardMapRequest ShardMap::wanted() const {
    const QRectF area = plotArea();
    return {.rowBegin = static_cast<int>(view().top()),
            .rowEnd = static_cast<int>(std::ceil(view().bottom())),
            .begin = static_cast<Index>(view().left()),
            .end = static_cast<Index>(std::ceil(view().right())),
            .strips = std::clamp(static_cast<int>(area.height() / pixelsPerStrip), 1, 256),
            .columns = std::clamp(static_cast<int>(area.width() / pixelsPerColumn), 1, 1024)};
}

void ShardMap::addStrips(ShardMapReply strips) {
    const auto covers = [&](const ShardMapReply& other) {
        return strips.begin <= other.begin && strips.end >= other.end && strips.rowBegin <= other.rowBegin &&
               std::ssize(strips.strips) * strips.rowsPerStrip >= std::ssize(other.strips) * other.rowsPerStrip;
    };
    m_detail = {};
    (m_backdrop.strips.empty() || covers(m_backdrop) ? m_backdrop : m_detail) = std::move(strips);
    update();
}

int ShardMap::rowShownAt(double y) const {
    const int row = std::clamp(static_cast<int>(y), 0, static_cast<int>(world().height()) - 1);
    const MapStrip* strip = stripOfRow(finestStrips(), row);
    return strip ? strip->row : row;
}

void ShardMap::setColours(MapColours colours) {
    m_colours = std::move(colours);
    update();
}

void ShardMap::setSelection(std::optional<int> tensor, std::span<const PieceInfo> pieces) {
    m_tensor = tensor;
    m_selected = worldAreasOf(pieces);
    update();
}

void ShardMap::setAlarms(std::span<const PieceInfo> pieces) {
    m_alarms = worldAreasOf(pieces);
    update();
}

void ShardMap::setHovered(const std::optional<PieceInfo>& piece) {
    m_hovered = piece ? std::vector{worldAreaOf(*piece)} : std::vector<QRectF>();
    update();
}

void ShardMap::setRank(std::optional<int> rank) {
    m_rank = rank;
    update();
}

void ShardMap::zoomTo(const PieceInfo& piece) {
    const QRectF area = worldAreaOf(piece);
    setView(area.adjusted(-area.width(), 0, area.width(), 0));
}

QRectF ShardMap::barOf(double row, double rows) const {
    const double height = pitch() * rows;
    const double above = pitch() >= pitchForFiles ? 18 : 0;
    const double below = pitch() >= pitchForRoles ? 18 + height / 16 : height >= 6 ? std::min(1 + height / 10, 6.0) : 0;
    const double top = toPixel(QPointF(0, row)).y();
    const QRectF area = plotArea();
    return {QPointF(area.left(), std::round(top + above)), QPointF(area.right(), std::round(top + height - below))};
}

QRectF ShardMap::areaOf(const QRectF& bar, double begin, double end) const {
    const double scale = bar.width() / view().width();
    const auto x = [&](double byte) {
        return bar.left() + std::round(std::clamp((byte - view().left()) * scale, 0.0, bar.width()));
    };
    return {QPointF(x(begin), bar.top()), QPointF(x(end), bar.bottom())};
}

std::vector<ShardMap::Line> ShardMap::visibleLines() const {
    std::vector<Line> lines;
    const int step = std::max(finestStrips().rowsPerStrip, static_cast<int>(2 / pitch()));
    const int rowCount = static_cast<int>(m_rows.rows.size());
    for (int row = static_cast<int>(view().top()) / step * step; row < view().bottom() && row < rowCount; row += step) {
        const MapStrip* detail = stripOfRow(m_detail, row);
        const MapStrip* backdrop = stripOfRow(m_backdrop, row);
        const bool covered = detail && static_cast<double>(m_detail.begin) <= view().left() &&
                             static_cast<double>(m_detail.end) >= view().right();
        if (detail || backdrop)
            lines.push_back({detail ? detail : backdrop, detail && !covered ? backdrop : nullptr, row,
                             barOf(row, std::min(step, rowCount - row))});
    }
    return lines;
}

void ShardMap::paintEvent(QPaintEvent*) {
    QPainter painter(this);
    painter.fillRect(rect(), theme().surface);
    if (m_backdrop.strips.empty())
        return drawPlaceholder(painter, rect(), m_message);
    painter.setFont(smallFont());
    drawGutter(painter);
    // Ticks are powers of two. Far along a row, rounded units could not tell neighbours apart.
    const double step = std::exp2(std::ceil(std::log2(view().width() * 110 / plotArea().width())));
    const bool exact = view().right() > 64 * step;
    drawBottomAxis(painter, step, 0, [exact](double byte) {
        return exact ? countText(static_cast<Index>(byte)) : bytesText(static_cast<Index>(byte));
    });

    painter.setClipRect(plotArea().adjusted(-2, -2, 12, 2));
    m_colours.light(m_tensor);
    const std::vector<Line> lines = visibleLines();
    drawBars(painter, lines);
    for (const Line& line : lines) {
        if (line.bar.height() >= 12)
            drawSegments(painter, line);
        if (pitch() >= pitchForRoles)
            drawRoles(painter, line);
        drawFiles(painter, line);
    }
    drawMarks(painter, m_selected, theme().text, false);
    drawMarks(painter, m_alarms, theme().nan, true);
    drawMarks(painter, m_hovered, theme().accent, false);
}

void ShardMap::drawBars(QPainter& painter, const std::vector<Line>& lines) {
    const QRectF area = plotArea();
    const double density = devicePixelRatioF();
    if (const QSize size = (area.size() * density).toSize(); size != m_canvas.size())
        m_canvas = QImage(size, QImage::Format_RGB32);
    m_canvas.fill(theme().surface);
    std::vector<QRgb> pixels(m_canvas.width());
    const double scale = m_canvas.width() / view().width();
    for (const Line& line : lines) {
        std::ranges::fill(pixels, theme().surface.rgb());
        if (line.backdrop)
            m_colours.paint(*line.backdrop, view().left(), scale, pixels);
        m_colours.paint(*line.strip, view().left(), scale, pixels);
        const int bottom = std::min(qRound((line.bar.bottom() - area.top()) * density), m_canvas.height());
        for (int y = std::max(qRound((line.bar.top() - area.top()) * density), 0); y < bottom; ++y)
            std::memcpy(m_canvas.scanLine(y), pixels.data(), pixels.size() * sizeof(QRgb));
    }
    painter.drawImage(area, m_canvas);
}

void ShardMap::drawSegments(QPainter& painter, const Line& line) {
    const MapStrip& strip = *line.strip;
    const double bytesPerPixel = view().width() / line.bar.width();
    for (std::size_t segment = 0; segment < strip.tensors.size(); ++segment) {
        const auto begin = static_cast<double>(strip.edges[segment]);
        const auto end = static_cast<double>(strip.edges[segment + 1]);
        if (end - begin < 4 * bytesPerPixel || end <= view().left() || begin >= view().right())
            continue;
        const QRectF area = areaOf(line.bar, begin, end);
        const int tensor = strip.tensors[segment];
        if (tensor >= 0)
            drawName(painter, area, tensor, m_colours.of(tensor, strip.kinds[segment]));
        else if (const auto use = static_cast<ByteUse>(-tensor); use == ByteUse::Padding || use == ByteUse::Unused)
            hatch(painter, area.adjusted(0, 0, -1, 0), theme().muted,
                  use == ByteUse::Padding ? Qt::BDiagPattern : Qt::Dense7Pattern);
    }
}

void ShardMap::drawName(QPainter& painter, const QRectF& area, int tensor, QRgb ground) {
    const bool upright = area.height() > area.width();
    const double room = std::max(area.width(), area.height()) - 8;
    if (room < 36 || std::min(area.width(), area.height()) < 14 || tensor >= std::ssize(m_catalog().names))
        return;
    if (m_names.size() > 4000)
        m_names.clear();
    QList<QStaticText>& endings = m_names[{tensor, upright}];
    if (endings.isEmpty()) {
        // "weight" alone would say nothing, so the shortest ending has two parts.
        for (QString name = qt(m_catalog().names[tensor]).right(120).simplified();; name = name.section('.', 1)) {
            endings.emplace_back(endings.isEmpty() ? name : "…" + name).setTextFormat(Qt::PlainText);
            endings.back().prepare({}, painter.font());
            if (name.count('.') < 2)
                break;
        }
    }
    const auto fitting =
        std::ranges::find_if(endings, [room](const QStaticText& text) { return text.size().width() <= room; });
    if (fitting == endings.end())
        return;
    const QTransform before = painter.transform();
    painter.translate(area.center().toPoint());
    if (upright)
        painter.rotate(-90);
    painter.setPen(readableOn(ground));
    painter.drawStaticText(-QPointF(fitting->size().width() / 2, fitting->size().height() / 2).toPoint(), *fitting);
    painter.setTransform(before);
}

void ShardMap::drawRoles(QPainter& painter, const Line& line) const {
    const MapStrip& strip = *line.strip;
    for (std::size_t first = 0; first < strip.tensors.size();) {
        const int kind = strip.kinds[first];
        if (strip.tensors[first] < 0 || kind >= std::ssize(m_rows.kinds)) {
            ++first;
            continue;
        }
        std::size_t last = first;
        for (std::size_t next = first;
             next < strip.tensors.size() && (strip.tensors[next] < 0 || strip.kinds[next] == kind); ++next)
            last = strip.tensors[next] < 0 ? last : next;
        const QRectF area =
            areaOf(line.bar, static_cast<double>(strip.edges[first]), static_cast<double>(strip.edges[last + 1]));
        first = last + 1;
        if (area.width() < 2)
            continue;
        const QString role = qt(m_rows.kinds[kind].role);
        painter.fillRect(QRectF(area.left(), area.bottom() + 3, area.width() - 1, 2),
                         roleColour(m_rows.kinds[kind].role));
        painter.setPen(theme().muted);
        if (area.width() > 30 && painter.fontMetrics().horizontalAdvance(role) < area.width() - 4)
            painter.drawText(QRectF(area.left(), area.bottom() + 5, area.width(), 14),
                             Qt::AlignCenter | Qt::TextSingleLine, role);
    }
}

void ShardMap::drawFiles(QPainter& painter, const Line& line) const {
    const Theme& t = theme();
    for (const MapFile& file : line.strip->files) {
        QRectF area = areaOf(line.bar, static_cast<double>(file.begin), static_cast<double>(file.end));
        const bool sound = file.status == "ok";
        if (static_cast<double>(file.end) <= view().left() || static_cast<double>(file.begin) >= view().right())
            continue;
        if (static_cast<double>(file.begin) > view().left() && area.width() >= 12)
            painter.fillRect(QRectF(area.left() - 2, area.top(), 4, area.height()), t.surface);
        if (!sound) {
            const QColor colour = file.status == "stray" ? t.warning : t.bad;
            QColor veil = t.tint(colour, 0.2);
            veil.setAlpha(200);
            area.setWidth(std::max(area.width(), 3.0));
            painter.fillRect(area, area.height() < 8 ? colour : veil);
            hatch(painter, area, colour, Qt::DiagCrossPattern);
            painter.setPen(QPen(colour, 2));
            painter.setBrush(Qt::NoBrush);
            painter.drawRect(area);
        }
        if (pitch() >= pitchForFiles && area.width() > 60) {
            painter.setPen(sound ? t.muted : t.bad);
            drawElided(painter, {area.left() + 2, area.top() - 18, area.width() - 10, 16}, Qt::AlignVCenter,
                       qt(file.name) + "  ·  " + (sound ? bytesText(file.bytes) : qt(file.status)));
        }
    }
    // The row goes on past the edge.
    if (line.strip->row < std::ssize(m_rows.rows) && view().left() == 0 && view().height() == world().height() &&
        static_cast<double>(m_rows.rows[line.strip->row].bytes) > view().right() + 1) {
        const QPointF tip(line.bar.right() + 9, std::max(line.bar.center().y(), plotArea().top() + 3));
        painter.setPen(Qt::NoPen);
        painter.setBrush(t.muted);
        painter.drawPolygon(QPolygonF{tip, tip + QPointF(-6, -4), tip + QPointF(-6, 4)});
    }
}

void ShardMap::drawMarks(QPainter& painter, const std::vector<QRectF>& marks, const QColor& colour, bool filled) const {
    // Thin rows leave no room for outlines: there, marks that line up join, and small ones are solid.
    const bool thin = pitch() < 6;
    QList<QRectF> areas;
    for (const QRectF& mark : marks) {
        if (!mark.intersects(view()))
            continue;
        QRectF area = thin ? toPixel(mark, 2) & plotArea() : areaOf(barOf(mark.top()), mark.left(), mark.right());
        if (thin && !areas.isEmpty() && std::abs(areas.back().left() - area.left()) < 1 &&
            std::abs(areas.back().right() - area.right()) < 1 && areas.back().adjusted(0, -1, 0, 1).intersects(area))
            areas.back() |= area;
        else
            areas << area;
    }
    painter.setPen(QPen(colour, filled ? 4 : 2, Qt::SolidLine, Qt::SquareCap, Qt::MiterJoin));
    painter.setBrush(filled ? QBrush(colour) : Qt::NoBrush);
    for (const QRectF& area : areas) {
        if (filled || (area.width() > 3 && area.height() > 3))
            painter.drawRect(area);
        else
            painter.fillRect(QRectF(area.topLeft(), area.size().expandedTo({2, 2})), colour);
    }
}

void ShardMap::drawGutter(QPainter& painter) const {
    const Theme& t = theme();
    const QRectF area = plotArea();
    const int step = static_cast<int>(std::exp2(std::max(0.0, std::ceil(std::log2(15 / pitch())))));
    const int end = std::min(static_cast<int>(std::ceil(view().bottom())), static_cast<int>(m_rows.rows.size()));
    for (int number = static_cast<int>(view().top()); number < end; ++number) {
        const MapRow& row = m_rows.rows[number];
        const bool chosen = m_rank == row.rank && row.file.empty();
        const bool sound = row.status == "ok";
        if (number % step != 0 && sound && !chosen)
            continue;
        const QRectF bar = barOf(number);
        const double top = std::max(bar.top(), area.top());
        const double height = std::max(std::min(bar.bottom(), area.bottom()) - top, 3.0);
        if (top > area.bottom() || bar.bottom() < area.top())
            continue;
        if (chosen || !sound)
            painter.fillRect(QRectF(area.left() - 8, top, 4, height), sound ? t.accent : t.bad);
        if (number % step != 0 || area.left() < 40)
            continue;
        painter.setFont(smallFont(chosen || !sound || pitch() >= pitchForFiles));
        painter.setPen(!sound ? t.bad : chosen ? t.accent : pitch() >= pitchForFiles ? t.text : t.muted);
        drawElided(painter, {0, std::max(top + height / 2 - 8, -2.0), area.left() - 14, 16},
                   Qt::AlignRight | Qt::AlignVCenter, row.file.empty() ? tr("rank %1").arg(row.rank) : qt(row.file));
    }
    painter.setFont(smallFont());
}

} // namespace shardscope
