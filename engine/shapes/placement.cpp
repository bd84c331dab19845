#include "engine/shapes/placement.h"

#include <limits>

namespace shardscope {

Placement Placement::single(Index count, Address address, Shape strides) {
    Placement placement;
    if (count > 0)
        placement.m_pieces = {{{0, count}, address}};
    placement.m_strides = std::move(strides);
    return placement;
}

Placement Placement::listed(std::vector<Piece> pieces) {
    Placement placement;
    std::erase_if(pieces, [](const Piece& piece) { return piece.range.empty(); });
    placement.m_pieces = std::move(pieces);
    return placement;
}

Placement Placement::inFlatGroup(Index count, std::shared_ptr<const Shards> shards, Index shardSize, Index start) {
    Placement placement;
    placement.m_count = count;
    placement.m_period = std::max<Index>(shardSize, 1);
    placement.m_phase = start;
    if (checkedAdd(start, count) > checkedMultiply(shardSize, std::ssize(*shards)))
        refuse("a flat group of {} x {} elements cannot hold elements {} to {}", shards->size(), shardSize, start,
               start + count);
    placement.m_shards = std::move(shards);
    return placement;
}

Placement Placement::splitEvenly(Index count, std::shared_ptr<const Shards> shards, Index start) {
    const Index share = ceilDiv(count, std::ssize(*shards));
    Placement placement = inFlatGroup(count, std::move(shards), share, 0);
    placement.m_base = start;
    return placement;
}

void Placement::renumberFiles(FileId first, MovedShards& moved) {
    for (Piece& piece : m_pieces)
        piece.address.file += first;
    if (!m_shards)
        return;
    std::shared_ptr<const Shards>& known = moved[m_shards];
    if (!known) {
        Shards shards = *m_shards;
        for (Address& address : shards)
            address.file += first;
        known = std::make_shared<const Shards>(std::move(shards));
    }
    m_shards = known;
}

Range Placement::shardsUsed() const {
    return m_count == 0 ? Range() : Range{m_phase / m_period, (m_phase + m_count - 1) / m_period + 1};
}

Piece Placement::pieceInShard(Index shard) const {
    const Index first = shard * m_period - m_phase;
    Piece piece{intersect(Range{first, first + m_period}, Range{0, m_count}),
                (*m_shards)[static_cast<std::size_t>(shard)]};
    piece.address.element += m_base + piece.range.begin - first;
    return piece;
}

void Placement::forEachPiece(Range range, const std::function<void(const Piece&)>& visit) const {
    if (m_shards) {
        range = intersect(range, Range{0, m_count});
        if (!range.empty())
            for (Index shard = (m_phase + range.begin) / m_period; shard <= (m_phase + range.end - 1) / m_period;
                 ++shard)
                visit(pieceInShard(shard));
        return;
    }
    auto piece = std::ranges::partition_point(m_pieces, [&](const Piece& p) { return p.range.end <= range.begin; });
    for (; piece != m_pieces.end() && piece->range.begin < range.end && !range.empty(); ++piece)
        visit(*piece);
}

void Placement::forEachPiece(const std::function<void(const Piece&)>& visit) const {
    forEachPiece({0, std::numeric_limits<Index>::max()}, visit);
}

} // namespace shardscope
