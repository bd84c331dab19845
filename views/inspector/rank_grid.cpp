#include "views/inspector/rank_grid.h"

#include "views/common/theme.h"

#include <QHelpEvent>
#include <QPainter>

#include <cmath>

namespace shardscope {
namespace {

constexpr double stageGap = 10;
constexpr QSizeF largestCell(190, 84);

QRectF rectangleAt(const std::vector<Index>& numbers, std::size_t at) {
    return {static_cast<double>(numbers[at + 1]), static_cast<double>(numbers[at]),
            static_cast<double>(numbers[at + 3]), static_cast<double>(numbers[at + 2])};
}

} // namespace

RankGrid::RankGrid() {
    setObjectName("rank_grid");
    setAccessibleName(tr("Ranks"));
    setFocusPolicy(Qt::StrongFocus);
    setCursor(Qt::PointingHandCursor);
    setMinimumSize(240, 120);
    setSizePolicy(QSizePolicy::Expanding, QSizePolicy::Expanding);
}

void RankGrid::setRanks(const Topology& topology, RanksReply ranks) {
    m_topology = topology;
    m_ranks = std::move(ranks);
    arrange();
}

void RankGrid::setSelected(std::optional<int> rank) {
    m_selected = rank;
    update();
}

void RankGrid::arrange() {
    const Topology& t = m_topology;
    m_origin = {t.pp > 1 || t.tp > 1 ? 62.0 : 0.0, 18};
    const QSizeF room(width() - m_origin.x(), height() - m_origin.y() - stageGap * std::min(t.pp - 1, 8));
    double best = -1;
    for (int columns = t.dp; columns >= 1; columns = columns > 1 ? (columns + 1) / 2 : 0) {
        const auto lines = static_cast<double>(ceilDiv(t.dp, columns) * t.tp);
        const QSizeF cell = QSizeF(room.width() / columns, room.height() / (lines * t.pp)).boundedTo(largestCell);
        // Wrapping hides the grid's meaning, so it has to gain much, and stops once there is room for words.
        const double score = std::min({cell.width() / 1.6, cell.height(), 54.0});
        if (score > 1.2 * best) {
            best = score;
            m_columns = columns;
            m_cell = cell;
            m_stageHeight = lines * cell.height() + (t.pp > 1 ? stageGap * std::min(t.pp - 1, 8) / (t.pp - 1) : 0);
        }
    }
    update();
    if (onArranged)
        onArranged();
}

QRectF RankGrid::cellOf(int rank) const {
    const Coordinates at = m_topology.coordinatesOf(rank);
    const int line = at.dp / m_columns * m_topology.tp + at.tp;
    const double gap = roomy() ? 6 : std::min(m_cell.width(), m_cell.height()) > 5 ? 1 : 0;
    return {m_origin + QPointF(at.dp % m_columns * m_cell.width(), at.pp * m_stageHeight + line * m_cell.height()),
            m_cell - QSizeF(gap, gap)};
}

std::optional<int> RankGrid::rankAt(QPointF point) const {
    for (int rank = 0; rank < count(); ++rank)
        if (cellOf(rank).contains(point))
            return rank;
    return {};
}

void RankGrid::paintEvent(QPaintEvent*) {
    if (count() == 0)
        return;
    QPainter painter(this);
    const auto [least, greatest] = std::ranges::minmax_element(m_ranks.ranks, {}, &RankLoad::bytes);
    painter.setRenderHint(QPainter::Antialiasing, roomy());
    for (int rank = 0; rank < count(); ++rank)
        drawCell(painter, rank, static_cast<double>(least->bytes), static_cast<double>(greatest->bytes));
    drawLabels(painter);
    if (m_selected && *m_selected < count()) {
        painter.setPen(QPen(roomy() ? theme().accent : theme().nan, 2));
        painter.setBrush(Qt::NoBrush);
        painter.drawRoundedRect(cellOf(*m_selected).adjusted(1, 1, -1, -1), roomy() ? 6 : 0, roomy() ? 6 : 0);
    }
}

void RankGrid::drawCell(QPainter& painter, int rank, double least, double greatest) const {
    const Theme& t = theme();
    const RankLoad& load = m_ranks.ranks[rank];
    const QRectF cell = cellOf(rank);
    const bool sound = load.status == "ok";
    if (!roomy()) {
        const double fraction = greatest > least ? (static_cast<double>(load.bytes) - least) / (greatest - least) : 0.5;
        painter.fillRect(cell, sound ? QColor(sequentialColour(fraction)) : t.bad);
        if (!sound)
            hatch(painter, cell, t.surface, Qt::DiagCrossPattern);
        return;
    }
    painter.setPen(Qt::NoPen);
    painter.setBrush(!sound ? t.tint(t.bad) : m_selected == rank ? t.tint(t.accent) : t.window);
    painter.drawRoundedRect(cell, 6, 6);
    const QRectF inside = cell.adjusted(9, 5, -9, -7);
    painter.setFont(smallFont(true));
    painter.setPen(sound ? t.text : t.bad);
    painter.drawText(inside, tr("rank %1").arg(rank));
    painter.setFont(smallFont());
    painter.setPen(sound ? t.muted : t.bad);
    painter.drawText(inside.adjusted(0, 15, 0, 0), sound ? bytesText(load.bytes) : qt(load.status));
    if (m_topology.ep > 1) {
        const int share = m_topology.expertRankOf(m_topology.coordinatesOf(rank).dp);
        painter.setPen(t.muted);
        painter.drawText(inside, Qt::AlignRight, (inside.width() > 115 ? tr("experts %1") : tr("e%1")).arg(share));
    }
    const double height = std::min(inside.height() - 30, 10.0);
    QRectF bar(inside.left(), inside.bottom() - height,
               inside.width() * static_cast<double>(load.bytes) / std::max(greatest, 1.0), height);
    painter.fillRect(bar, t.border);
    for (std::size_t role = 0; role < m_ranks.roles.size(); ++role) {
        bar.setWidth(std::min(inside.width() * static_cast<double>(load.bytesByRole[role]) / std::max(greatest, 1.0),
                              inside.right() - bar.left()));
        painter.fillRect(bar, roleColour(m_ranks.roles[role]));
        bar.moveLeft(bar.right());
    }
}

void RankGrid::drawLabels(QPainter& painter) const {
    const Topology& t = m_topology;
    painter.setFont(smallFont());
    painter.setPen(theme().muted);
    if (m_columns == t.dp && roomy()) {
        for (int dp = 0; dp < t.dp; ++dp)
            painter.drawText(QPointF(cellOf(t.rankOf({dp})).left() + 9, 11), tr("data %1").arg(dp));
    } else {
        painter.drawText(QPointF(m_origin.x(), 11),
                         m_columns == t.dp ? tr("data ranks 0–%1").arg(t.dp - 1)
                                           : tr("data ranks 0–%1, %2 to a line").arg(t.dp - 1).arg(m_columns));
    }
    double free = 0;
    for (int rank = 0; rank < count(); ++rank) {
        const Coordinates at = t.coordinatesOf(rank);
        const QRectF cell = cellOf(rank);
        if (at.dp % m_columns != 0 || cell.top() < free)
            continue;
        QStringList lines;
        if (t.pp > 1)
            lines << tr("stage %1").arg(at.pp);
        if (t.tp > 1 && (m_cell.height() >= 14 * (lines.size() + 1.0)))
            lines << tr("tensor %1").arg(at.tp);
        else if (at.tp > 0 || at.dp > 0)
            continue;
        const double height = std::max(cell.height(), 13.0);
        painter.drawText(QRectF(0, cell.top(), m_origin.x() - 8, height), Qt::AlignRight | Qt::AlignVCenter,
                         lines.join('\n'));
        free = cell.top() + height - 1;
    }
}

void RankGrid::mousePressEvent(QMouseEvent* event) {
    if (const std::optional<int> rank = rankAt(event->position()))
        onPicked(*rank);
}

void RankGrid::keyPressEvent(QKeyEvent* event) {
    const int right = (event->key() == Qt::Key_Right) - (event->key() == Qt::Key_Left);
    const int down = (event->key() == Qt::Key_Down) - (event->key() == Qt::Key_Up);
    if ((right == 0 && down == 0) || count() == 0)
        return QWidget::keyPressEvent(event);
    // The search takes small steps, to get over the gap between stages.
    const QPointF from = cellOf(m_selected.value_or(0)).center();
    for (int step = 2; step < 24; ++step)
        if (const auto rank = rankAt(from + QPointF(right * m_cell.width(), down * m_cell.height()) * step / 2))
            return onPicked(*rank);
}

bool RankGrid::event(QEvent* event) {
    if (event->type() == QEvent::ToolTip) {
        const auto* help = static_cast<QHelpEvent*>(event);
        QStringList lines;
        if (const std::optional<int> rank = rankAt(help->pos())) {
            const Coordinates at = m_topology.coordinatesOf(*rank);
            const RankLoad& load = m_ranks.ranks[*rank];
            lines << tr("Rank %1").arg(*rank) + (load.status == "ok" ? "" : " (" + qt(load.status) + ")")
                  << tr("data %1, tensor %2, stage %3, experts %4")
                         .arg(at.dp)
                         .arg(at.tp)
                         .arg(at.pp)
                         .arg(m_topology.expertRankOf(at.dp))
                  << tr("%1 in %2").arg(bytesText(load.bytes), countedText(load.files, "file"));
        }
        showToolTip(this, help->pos(), lines);
        return true;
    }
    return QWidget::event(event);
}

RegionView::RegionView() {
    setObjectName("regions");
    setAccessibleName(tr("Owners of the tensor's elements"));
    setFrame({56, 4, 12, 24}, 90);
}

void RegionView::setPieces(const std::vector<Index>& shape, std::vector<PieceInfo> pieces, int replica) {
    m_copies.clear();
    for (const PieceInfo& piece : pieces)
        if (piece.replica != replica)
            m_copies[{piece.elementBegin, piece.elementEnd}] << piece.rank;
    std::erase_if(pieces, [replica](const PieceInfo& piece) { return piece.replica != replica; });
    m_pieces = std::move(pieces);
    const Index columns = shape.empty() ? 1 : std::max<Index>(shape.back(), 1);
    const Index rows = elementCount(shape) / columns;
    if (const QSizeF size(static_cast<double>(columns), static_cast<double>(rows)); size != world())
        setWorld(size, {8, 4});
    update();
}

void RegionView::setRank(std::optional<int> rank) {
    m_rank = rank;
    update();
}

const PieceInfo* RegionView::pieceAt(QPointF point) const {
    for (const PieceInfo& piece : m_pieces)
        for (std::size_t at = 0; at < piece.rectangles.size(); at += 4)
            if (rectangleAt(piece.rectangles, at).contains(point))
                return &piece;
    return nullptr;
}

void RegionView::paintEvent(QPaintEvent*) {
    if (m_pieces.empty())
        return;
    QPainter painter(this);
    drawMatrixAxes(painter);
    const QRectF area = plotArea();
    painter.setClipRect(area);
    painter.fillRect(area, colourOf(ByteUse::Lost));
    for (const PieceInfo& piece : m_pieces)
        drawPiece(painter, piece);
    if (area.width() / view().width() >= 7 && area.height() / view().height() >= 7) {
        QColor line = theme().surface;
        line.setAlpha(60);
        for (double x = std::ceil(view().left()); x < view().right(); ++x)
            painter.fillRect(QRectF(std::round(toPixel(QPointF(x, 0)).x()), area.top(), 1, area.height()), line);
        for (double y = std::ceil(view().top()); y < view().bottom(); ++y)
            painter.fillRect(QRectF(area.left(), std::round(toPixel(QPointF(0, y)).y()), area.width(), 1), line);
    }
}

void RegionView::drawPiece(QPainter& painter, const PieceInfo& piece) const {
    const Theme& t = theme();
    const bool sound = piece.status == "ok";
    // Eight colours would repeat, and make distant ranks look like one owner.
    const auto place = static_cast<double>(&piece - m_pieces.data()) / static_cast<double>(m_pieces.size());
    const QColor own = m_pieces.size() <= 8
                           ? t.series(piece.rank)
                           : blend(sequentialColour(place), t.surface, (&piece - m_pieces.data()) % 2 * 0.25);
    const QColor colour = sound ? t.tint(own, !m_rank || m_rank == piece.rank ? 1 : 0.55) : t.tint(t.bad, 0.3);
    QRectF largest;
    for (std::size_t at = 0; at < piece.rectangles.size(); at += 4) {
        const QRectF area = toPixel(rectangleAt(piece.rectangles, at), 1) & plotArea();
        const QRectF snapped(QPointF(area.topLeft().toPoint()), QPointF(area.bottomRight().toPoint()));
        painter.fillRect(snapped, colour);
        if (!sound)
            hatch(painter, snapped, t.bad, Qt::DiagCrossPattern);
        if (area.width() * area.height() > largest.width() * largest.height())
            largest = area;
    }
    if (largest.width() < 46 || largest.height() < 14)
        return;
    QString text = tr("rank %1").arg(piece.rank) + (sound ? "" : ": " + qt(piece.status));
    if (const auto copies = m_copies.find({piece.elementBegin, piece.elementEnd});
        copies != m_copies.end() && largest.height() > 32 && largest.width() > 130) {
        QStringList ranks;
        for (const int rank : copies->second.mid(0, 4))
            ranks << QString::number(rank);
        text += tr("\nalso on %1").arg(ranks.join(", ")) + (copies->second.size() > 4 ? "…" : "");
    }
    painter.setFont(smallFont(true));
    painter.setPen(readableOn(colour));
    painter.drawText(largest, Qt::AlignCenter, text);
}

} // namespace shardscope
