#pragma once

#include "views/inspector/parts.h"

#include <span>

namespace shardscope {

/// The colours of a shard map's segments, as a table, because a frame looks up a hundred thousand.
class MapColours {
public:
    MapColours();
    static MapColours byLayer(const CatalogReply& catalog);
    /// Shades leave the hues to the roles, which the summary shows beside a picture that has no key of its own.
    static MapColours byLayerInShades(const CatalogReply& catalog);
    static MapColours byGroup(const CatalogReply& catalog);
    static MapColours byRole(const std::vector<ContentKind>& kinds);
    static MapColours byType(const std::vector<ContentKind>& kinds);
    /// Each role gets one logarithmic scale.
    static MapColours byMeasure(const std::vector<ContentKind>& kinds, const MeasuresReply& measures,
                                std::vector<double> RoleMeasures::* measure);
    /// Gives everything one quiet colour, as a ground for marks.
    static MapColours plain();

    /// With a tensor in the light, the others fade.
    void light(std::optional<int> tensor) { m_lit = tensor.value_or(-1); }
    QRgb of(int tensor, int kind) const;
    /// Draws a line of pixels, of which the first is at byte `begin`.
    void paint(const MapStrip& strip, double begin, double pixelsPerByte, std::span<QRgb> line) const;

    std::vector<Legend::Key> keys;
    QStringList scale;

private:
    /// A colour is at m_offsetOfKind[kind] + m_stepOfTensor x tensor.
    std::vector<QRgb> m_table;
    std::vector<std::size_t> m_offsetOfKind;
    std::size_t m_stepOfTensor = 0;
    std::array<QRgb, 5> m_ofUse{};
    QRgb m_ground;
    int m_lit = -1;
};

} // namespace shardscope
