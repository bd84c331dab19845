#include "views/inspector/map_colours.h"

#include "views/common/theme.h"

#include <cmath>

namespace shardscope {
namespace {

/// Blends the colour three eighths of the way to `ground`.
QRgb faded(QRgb colour, QRgb ground) {
    const auto eighths = [](QRgb rgb, unsigned count) { return (rgb >> 3 & 0x1f1f1f) * count; };
    return 0xff000000 | (eighths(colour, 5) + eighths(ground, 3));
}

} // namespace

MapColours::MapColours() : m_ground(theme().surface.rgb()) {
    for (std::size_t use = 0; use < m_ofUse.size(); ++use)
        m_ofUse[use] = colourOf(static_cast<ByteUse>(use)).rgb();
}

MapColours MapColours::byLayer(const CatalogReply& catalog) {
    MapColours colours;
    colours.m_stepOfTensor = 1;
    for (const int layer : catalog.layers)
        colours.m_table.push_back(theme().series(layer).rgb());
    colours.keys.push_back({QObject::tr("A colour for each layer")});
    return colours;
}

MapColours MapColours::byLayerInShades(const CatalogReply& catalog) {
    MapColours colours;
    colours.m_stepOfTensor = 1;
    for (const int layer : catalog.layers)
        colours.m_table.push_back(blend(theme().surface, blend(theme().text, theme().series(6), 0.3),
                                        std::array{0.8, 0.3, 0.55}[static_cast<std::size_t>(layer) % 3])
                                      .rgb());
    return colours;
}

MapColours MapColours::byGroup(const CatalogReply& catalog) {
    const auto colourOfGroup = [](int group) { return group < 0 ? theme().muted : theme().series(group); };
    MapColours colours;
    colours.m_stepOfTensor = 1;
    int last = -1;
    for (const int group : catalog.groups) {
        colours.m_table.push_back(colourOfGroup(group).rgb());
        last = std::max(last, group);
    }
    for (int group = 0; group <= std::min(last, 7); ++group)
        colours.keys.push_back({QObject::tr("group %1").arg(group), colourOfGroup(group)});
    if (std::ranges::count(catalog.groups, -1) > 0)
        colours.keys.push_back({QObject::tr("in no group"), colourOfGroup(-1)});
    return colours;
}

MapColours MapColours::byRole(const std::vector<ContentKind>& kinds) {
    MapColours colours;
    for (const ContentKind& kind : kinds) {
        colours.m_offsetOfKind.push_back(colours.m_table.size());
        colours.m_table.push_back(roleColour(kind.role).rgb());
        if (std::ranges::count(colours.keys, qt(kind.role), &Legend::Key::text) == 0)
            colours.keys.push_back({qt(kind.role), roleColour(kind.role)});
    }
    return colours;
}

MapColours MapColours::byType(const std::vector<ContentKind>& kinds) {
    MapColours colours;
    for (const ContentKind& kind : kinds) {
        const auto key = std::ranges::find(colours.keys, qt(kind.dtype), &Legend::Key::text);
        const QColor colour = theme().series(static_cast<int>(key - colours.keys.begin()));
        if (key == colours.keys.end())
            colours.keys.push_back({qt(kind.dtype), colour});
        colours.m_offsetOfKind.push_back(colours.m_table.size());
        colours.m_table.push_back(colour.rgb());
    }
    return colours;
}

MapColours MapColours::byMeasure(const std::vector<ContentKind>& kinds, const MeasuresReply& measures,
                                 std::vector<double> RoleMeasures::* measure) {
    MapColours colours;
    colours.m_stepOfTensor = 1;
    colours.m_offsetOfKind.resize(kinds.size());
    colours.scale = {QObject::tr("least of its role"), QObject::tr("greatest, on a log scale")};
    for (const RoleMeasures& role : measures.roles) {
        for (std::size_t kind = 0; kind < kinds.size(); ++kind)
            if (kinds[kind].role == role.role)
                colours.m_offsetOfKind[kind] = colours.m_table.size();
        double least = HUGE_VAL;
        double greatest = 0;
        for (const double value : role.*measure) {
            least = value > 0 ? std::min(least, value) : least;
            greatest = value > 0 ? std::max(greatest, value) : greatest;
        }
        const double span = std::max(std::log(greatest / least), 1e-9);
        for (const double value : role.*measure)
            colours.m_table.push_back(std::isnan(value)
                                          ? theme().muted.rgb()
                                          : sequentialColour(value > 0 ? std::log(value / least) / span : 0));
        if (greatest > 0)
            colours.keys.push_back({qt(role.role) + ": " + numberText(least, 2) + " – " + numberText(greatest, 2)});
    }
    return colours;
}

MapColours MapColours::plain() {
    MapColours colours;
    colours.m_table = {theme().tint(theme().accent, 0.35).rgb()};
    return colours;
}

QRgb MapColours::of(int tensor, int kind) const {
    if (tensor < 0)
        return m_ofUse[std::min<std::size_t>(-tensor, m_ofUse.size() - 1)];
    const auto slot = static_cast<std::size_t>(kind);
    const std::size_t at = (slot < m_offsetOfKind.size() ? m_offsetOfKind[slot] : 0) + m_stepOfTensor * tensor;
    // The files may have changed since the catalog was read.
    const QRgb colour = at < m_table.size() ? m_table[at] : m_ofUse[static_cast<std::size_t>(ByteUse::Unused)];
    return m_lit < 0 || tensor == m_lit ? colour : faded(colour, m_ground);
}

void MapColours::paint(const MapStrip& strip, double begin, double pixelsPerByte, std::span<QRgb> line) const {
    const auto width = static_cast<double>(line.size());
    const auto pixelOf = [&](Index byte) {
        return static_cast<std::size_t>(
            std::clamp((static_cast<double>(byte) - begin) * pixelsPerByte + 0.5, 0.0, width));
    };
    if (strip.tensors.empty())
        return;
    std::size_t left = pixelOf(strip.edges[0]);
    for (std::size_t segment = 0; segment < strip.tensors.size() && left < line.size(); ++segment) {
        const std::size_t right = pixelOf(strip.edges[segment + 1]);
        if (right <= left)
            continue;
        std::fill(line.data() + left, line.data() + right, of(strip.tensors[segment], strip.kinds[segment]));
        if (right - left >= 4 && right < line.size())
            line[right - 1] = m_ground;
        left = right;
    }
}

} // namespace shardscope
