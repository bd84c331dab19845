#include "views/inspector/side_by_side.h"

#include "views/inspector/heatmap.h"
#include "views/inspector/parts.h"

#include <QScopedValueRollback>

namespace shardscope {
namespace {

ColourScale scaleBetween(double least, double greatest) {
    const double magnitude = std::max(-least, greatest);
    return least < 0 && greatest >= 0 ? ColourScale{false, -magnitude, magnitude} : ColourScale{false, least, greatest};
}

} // namespace

SideBySide::SideBySide(Backend& backend) : Card({}), m_backend(backend) {
    QBoxLayout* maps = row({}, 4);
    const std::array names{std::pair{"map_here", tr("Here")}, std::pair{"map_there", tr("There")},
                           std::pair{"map_difference", tr("Here minus there")}};
    for (std::size_t at = 0; at < m_sides.size(); ++at) {
        Side& side = m_sides[at];
        side.map = named(names[at].first, new Heatmap);
        side.map->setAccessibleName(names[at].second);
        side.map->setMinimumSize(200, 120);
        side.map->setBordersShown(false);
        side.map->onViewChanged = [this, &side] {
            load(side);
            if (m_syncing)
                return;
            const QScopedValueRollback syncing(m_syncing, true);
            for (const Side& other : m_sides)
                if (&other != &side)
                    other.map->setView(side.map->view());
        };
        QLabel* title = makeLabel(names[at].second, "caption");
        title->setAlignment(Qt::AlignCenter);
        maps->addLayout(column({title, {side.map, 1}}, 0), 1);
    }
    body()->addLayout(maps, 1);
}

void SideBySide::clear(const QString& message) {
    setTitle({});
    setNote({});
    for (Side& side : m_sides) {
        side.values = {};
        side.pending = {};
        side.map->clear(message);
    }
}

void SideBySide::showTensor(const QuantityRef& values, const std::vector<Index>& shape,
                            const std::vector<Index>& position) {
    clear(tr("Reading…"));
    setTitle(qt(values.tensor));
    setNote((values.signal.empty() ? tr("weight") : qt(values.signal)) + "  ·  " + shapeText(shape));
    m_position = shape.size() > 2 ? position : std::vector<Index>();
    const QSizeF matrix(shape.empty() ? 1 : static_cast<double>(shape.back()),
                        shape.size() < 2 ? 1 : static_cast<double>(shape[shape.size() - 2]));
    for (const Side& side : m_sides)
        side.map->setWorld(matrix, {6, 5});
    m_sides[0].values = {values.checkpoint, values.tensor, values.signal};
    m_sides[1].values = {*values.baseline, values.tensor, values.signal};
    m_sides[2].values = values;
    for (Side& side : m_sides)
        load(side);
}

void SideBySide::load(Side& side) {
    side.pending = {};
    if (side.values.tensor.empty() || side.map->showsAllExactly())
        return;
    TileRequest request = side.map->wanted();
    request.values = side.values;
    request.position = m_position;
    request.preview = false;
    side.pending = m_backend.send(
        request,
        [this, &side](TileReply reply) {
            try {
                side.map->addTile(std::move(reply));
                rescale();
            } catch (const Error& error) {
                side.map->clear(errorText(error));
            }
        },
        [&side](const QString& message) { side.map->clear(message); });
}

void SideBySide::rescale() {
    const auto& [here, there, difference] = m_sides;
    if (const Heatmap::Tile* tile = difference.map->tile()) {
        const double magnitude = std::max(-tile->reply.min, tile->reply.max);
        difference.map->setScale(scaleBetween(-magnitude, magnitude));
    }
    const Heatmap::Tile* a = here.map->tile() ? here.map->tile() : there.map->tile();
    const Heatmap::Tile* b = there.map->tile() ? there.map->tile() : a;
    for (Heatmap* map : {here.map, there.map})
        if (a)
            map->setScale(scaleBetween(std::min(a->reply.min, b->reply.min), std::max(a->reply.max, b->reply.max)));
}

} // namespace shardscope
