#include "views/inspector/heatmap.h"

#include "views/common/theme.h"
#include "views/inspector/parts.h"

#include <QPainter>

#include <cmath>

namespace shardscope {
namespace {

constexpr double pixelsPerCell = 3;
constexpr qsizetype maxBorders = 3000;
constexpr std::size_t maxAlarms = 150;
constexpr std::size_t maxOwners = 64;

template <class Number>
std::vector<Number> decoded(const std::string& base64, Index count) {
    const QByteArray bytes = QByteArray::fromBase64(QByteArray::fromRawData(base64.data(), std::ssize(base64)));
    if (bytes.size() != count * static_cast<Index>(sizeof(Number)))
        refuse("a tile of {} cells came with {} bytes", count, bytes.size());
    std::vector<Number> numbers(count);
    std::copy_n(bytes.constData(), bytes.size(), reinterpret_cast<char*>(numbers.data()));
    return numbers;
}

void traceOwners(Heatmap::Tile& tile, const std::vector<std::int32_t>& ranks) {
    const Index width = tile.reply.width;
    const auto extend = [&](const QLineF& line) {
        if (!tile.borders.isEmpty() && tile.borders.back().p2() == line.p1() &&
            (tile.borders.back().dx() == 0) == (line.dx() == 0))
            tile.borders.back().setP2(line.p2());
        else if (tile.borders.size() <= maxBorders)
            tile.borders << line;
    };
    for (Index cell = width; cell < std::ssize(ranks); ++cell)
        if (ranks[cell] != ranks[cell - width])
            extend({tile.cellArea(cell).topLeft(), tile.cellArea(cell).topRight()});
    for (Index x = 1; x < width; ++x)
        for (Index cell = x; cell < std::ssize(ranks); cell += width)
            if (ranks[cell] != ranks[cell - 1])
                extend({tile.cellArea(cell).topLeft(), tile.cellArea(cell).bottomLeft()});
    for (Index cell = 0; cell < std::ssize(ranks) && tile.owners.size() <= maxOwners; ++cell)
        if (ranks[cell] >= 0 && (cell == 0 || ranks[cell] != ranks[cell - 1]) &&
            std::ranges::count(tile.owners, ranks[cell], &std::pair<int, QRectF>::first) == 0)
            tile.owners.emplace_back(ranks[cell], tile.cellArea(cell));
    // This many borders would hide the values.
    if (tile.borders.size() > maxBorders || tile.owners.size() > maxOwners) {
        tile.borders.clear();
        tile.owners.clear();
    }
}

} // namespace

double ColourScale::fractionOf(double value) const {
    double fraction = 0.5;
    if (diverges())
        fraction = 0.5 + value / (value < 0 ? -low : high) / 2;
    else if (high > low)
        fraction = logarithmic ? std::log(std::abs(value) / low) / std::log(high / low) : (value - low) / (high - low);
    return fraction > 0 ? std::min(fraction, 1.0) : 0;
}

QRgb ColourScale::colourAt(double fraction) const {
    return diverges() ? divergingColour(2 * fraction - 1) : sequentialColour(fraction);
}

QRectF Heatmap::Tile::area() const {
    return {QPointF(static_cast<double>(reply.columnBegin), static_cast<double>(reply.rowBegin)),
            QPointF(static_cast<double>(reply.columnEnd), static_cast<double>(reply.rowEnd))};
}

QRectF Heatmap::Tile::cellArea(Index cell) const {
    const Index row = reply.rowBegin + cell / reply.width * reply.rowsPerCell;
    const Index column = reply.columnBegin + cell % reply.width * reply.columnsPerCell;
    return {static_cast<double>(column), static_cast<double>(row), static_cast<double>(reply.columnsPerCell),
            static_cast<double>(reply.rowsPerCell)};
}

std::optional<Index> Heatmap::Tile::cellAt(QPointF point) const {
    const Index y = (static_cast<Index>(point.y()) - reply.rowBegin) / reply.rowsPerCell;
    const Index x = (static_cast<Index>(point.x()) - reply.columnBegin) / reply.columnsPerCell;
    return area().contains(point) && y < reply.height && x < reply.width ? std::optional(y * reply.width + x)
                                                                         : std::nullopt;
}

Heatmap::Heatmap() {
    setObjectName("heatmap");
    setAccessibleName(tr("Heatmap"));
    setFrame({56, 6, 92, 24}, 160);
    setAttribute(Qt::WA_OpaquePaintEvent);
}

void Heatmap::clear(const QString& message) {
    m_message = message;
    m_backdrop.reset();
    m_detail.reset();
    update();
}

TileRequest Heatmap::wanted() const {
    return {.rowBegin = static_cast<Index>(view().top()),
            .rowEnd = static_cast<Index>(std::ceil(view().bottom())),
            .columnBegin = static_cast<Index>(view().left()),
            .columnEnd = static_cast<Index>(std::ceil(view().right())),
            .height = std::clamp<Index>(static_cast<Index>(plotArea().height() / pixelsPerCell), 1, 512),
            .width = std::clamp<Index>(static_cast<Index>(plotArea().width() / pixelsPerCell), 1, 1024)};
}

bool Heatmap::showsAllExactly() const {
    if (!m_backdrop || m_detail || !m_backdrop->reply.exact)
        return false;
    const TileRequest request = wanted();
    return 2 * ceilDiv(*request.rowEnd - request.rowBegin, request.height) > m_backdrop->reply.rowsPerCell &&
           2 * ceilDiv(*request.columnEnd - request.columnBegin, request.width) > m_backdrop->reply.columnsPerCell;
}

void Heatmap::addTile(TileReply reply) {
    const Index cells = reply.height * reply.width;
    const std::vector<float> lows = decoded<float>(std::exchange(reply.lows, {}), cells);
    const std::vector<char> flags = decoded<char>(std::exchange(reply.flags, {}), cells);
    const std::vector<std::int32_t> ranks = decoded<std::int32_t>(std::exchange(reply.ranks, {}), cells);
    Tile tile{.values = decoded<float>(std::exchange(reply.highs, {}), cells),
              .flags = QByteArray(flags.data(), cells)};
    tile.reply = std::move(reply);
    float greatest = 0;
    for (Index cell = 0; cell < cells; ++cell) {
        float& value = tile.values[cell];
        value = -lows[cell] > value ? lows[cell] : value;
        if (std::abs(value) > greatest) {
            greatest = std::abs(value);
            tile.peak = tile.cellArea(cell);
        }
        if (flags[cell] & (cell_flag::nan | cell_flag::infinity) && tile.alarms.size() < maxAlarms)
            tile.alarms.push_back(tile.cellArea(cell));
    }
    traceOwners(tile, ranks);
    colour(tile);
    const bool coversAll = tile.area().size() == world();
    m_detail.reset();
    // A preview never replaces the exact picture.
    if (!coversAll)
        m_detail = std::move(tile);
    else if (tile.reply.exact || !m_backdrop || !m_backdrop->reply.exact)
        m_backdrop = std::move(tile);
    update();
}

void Heatmap::setScale(const ColourScale& scale) {
    if (std::exchange(m_scale, scale) != scale)
        recolour();
}

void Heatmap::recolour() {
    for (std::optional<Tile>* tile : {&m_backdrop, &m_detail})
        if (*tile)
            colour(**tile);
    update();
}

void Heatmap::colour(Tile& tile) const {
    std::array<QRgb, 511> palette;
    for (std::size_t step = 0; step < palette.size(); ++step)
        palette[step] = m_scale.colourAt(static_cast<double>(step) / (palette.size() - 1));
    const QRgb nan = theme().nan.rgb();
    const QRgb infinity = theme().infinity.rgb();
    const QRgb unreadable = colourOf(ByteUse::Lost).rgb();
    tile.image = QImage(static_cast<int>(tile.reply.width), static_cast<int>(tile.reply.height), QImage::Format_RGB32);
    auto* pixels = reinterpret_cast<QRgb*>(tile.image.bits());
    for (Index cell = 0; cell < std::ssize(tile.values); ++cell) {
        const char flags = tile.flags.at(cell);
        pixels[cell] = flags & cell_flag::nan        ? nan
                       : flags & cell_flag::infinity ? infinity
                       : flags & cell_flag::lost
                           ? unreadable
                           : palette[std::lround(m_scale.fractionOf(tile.values[cell]) * (palette.size() - 1))];
    }
}

void Heatmap::setBordersShown(bool shown) {
    m_bordersShown = shown;
    update();
}

void Heatmap::setPicked(std::optional<QPointF> cell) {
    m_picked = cell;
    update();
}

void Heatmap::paintEvent(QPaintEvent*) {
    QPainter painter(this);
    painter.fillRect(rect(), theme().surface);
    const Tile* finest = tile();
    if (!finest)
        return drawPlaceholder(painter, rect(), m_message);
    drawMatrixAxes(painter);
    drawColourBar(painter);
    painter.setClipRect(plotArea());
    if (m_backdrop && m_detail && !m_detail->area().contains(view()))
        drawCells(painter, *m_backdrop);
    drawCells(painter, *finest);
    drawValues(painter, *finest);
    // Close up, a lone owner's label would only cover a value.
    if (m_bordersShown && (finest->owners.size() > 1 || view().size() == world()))
        drawOwners(painter, *finest);
    painter.setClipRect(plotArea().adjusted(-10, -10, 10, 10));
    painter.setRenderHint(QPainter::Antialiasing);
    if (finest->peak && finest->reply.exact && finest->reply.rowsPerCell * finest->reply.columnsPerCell > 1)
        drawRing(painter, *finest->peak, theme().text);
    for (const QRectF& alarm : finest->alarms)
        drawRing(painter, alarm, theme().nan);
    if (m_picked && QRectF(*m_picked, QSizeF(1, 1)).intersects(view())) {
        painter.setBrush(Qt::NoBrush);
        for (const QPen& pen : {QPen(theme().surface, 5), QPen(theme().text, 2)}) {
            painter.setPen(pen);
            painter.drawRect(toPixel(QRectF(*m_picked, QSizeF(1, 1)), 9));
        }
    }
}

void Heatmap::drawCells(QPainter& painter, const Tile& tile) const {
    if (tile.image.isNull())
        return;
    const QRectF shown = tile.area() & view();
    const QRectF first = tile.cellArea(0);
    const QPointF offset = shown.topLeft() - first.topLeft();
    painter.drawImage(toPixel(shown), tile.image,
                      QRectF(offset.x() / first.width(), offset.y() / first.height(), shown.width() / first.width(),
                             shown.height() / first.height()));
}

void Heatmap::drawValues(QPainter& painter, const Tile& tile) const {
    const QSizeF size(plotArea().width() / view().width(), plotArea().height() / view().height());
    if (tile.reply.rowsPerCell * tile.reply.columnsPerCell > 1 || size.width() < 54 || size.height() < 15)
        return;
    painter.setFont(smallFont());
    for (Index cell = 0; cell < std::ssize(tile.values); ++cell) {
        if (!tile.cellArea(cell).intersects(view()))
            continue;
        const char flags = tile.flags.at(cell);
        const QString text = flags & cell_flag::nan        ? "NaN"
                             : flags & cell_flag::infinity ? "Inf"
                             : flags & cell_flag::lost     ? tr("missing")
                                                           : numberText(tile.values[cell], size.width() > 84   ? 5
                                                                                           : size.width() > 66 ? 3
                                                                                                               : 2);
        painter.setPen(readableOn(reinterpret_cast<const QRgb*>(tile.image.constBits())[cell]));
        painter.drawText(toPixel(tile.cellArea(cell)), Qt::AlignCenter, text);
    }
}

void Heatmap::drawOwners(QPainter& painter, const Tile& tile) const {
    for (const QLineF& border : tile.borders)
        painter.fillRect(toPixel(QRectF(border.p1(), border.p2()), 2), theme().text);
    painter.setFont(smallFont(true));
    QList<QRectF> taken;
    for (const auto& [rank, cell] : tile.owners) {
        const QString text = tr("rank %1").arg(rank);
        const QPointF corner = toPixel(cell.topLeft());
        QRectF label(std::max(corner.x(), plotArea().left()), std::max(corner.y(), plotArea().top()),
                     painter.fontMetrics().horizontalAdvance(text) + 10, 15);
        label.moveRight(std::min(label.right(), plotArea().right()));
        if (std::ranges::any_of(taken, [&](const QRectF& other) { return other.intersects(label); }))
            continue;
        taken << label;
        painter.fillRect(label, theme().text);
        painter.setPen(theme().surface);
        painter.drawText(label, Qt::AlignCenter, text);
    }
}

void Heatmap::drawRing(QPainter& painter, const QRectF& area, const QColor& colour) const {
    const QRectF pixels = toPixel(area, 1);
    if (!area.intersects(view()) || std::min(pixels.width(), pixels.height()) > 12)
        return;
    painter.setBrush(Qt::NoBrush);
    for (const QPen& pen : {QPen(theme().surface, 4), QPen(colour, 2)}) {
        painter.setPen(pen);
        painter.drawEllipse(pixels.center(), 9, 9);
    }
}

void Heatmap::drawColourBar(QPainter& painter) const {
    const QRectF area = plotArea();
    const QRectF bar(area.right() + 14, area.top(), 10, area.height());
    QLinearGradient gradient(bar.bottomLeft(), bar.topLeft());
    for (int step = 0; step <= 24; ++step)
        gradient.setColorAt(step / 24.0, m_scale.colourAt(step / 24.0));
    painter.fillRect(bar, gradient);
    const double middle = m_scale.diverges()    ? 0
                          : m_scale.logarithmic ? std::sqrt(m_scale.low * m_scale.high)
                                                : (m_scale.low + m_scale.high) / 2;
    painter.setPen(theme().muted);
    const QRectF labels(bar.right() + 6, bar.top(), 70, bar.height());
    painter.drawText(labels, Qt::AlignTop, numberText(m_scale.high, 3));
    painter.drawText(labels, Qt::AlignVCenter, numberText(middle, 3));
    painter.drawText(labels, Qt::AlignBottom, numberText(m_scale.low, 3));
}

} // namespace shardscope
