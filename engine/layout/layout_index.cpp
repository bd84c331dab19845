#include "engine/layout/layout_index.h"

#include "engine/layout/overlap.h"

namespace shardscope {

TensorsByName::TensorsByName(const Layout& layout) {
    m_tensors.reserve(layout.tensors.size());
    for (const Tensor& tensor : layout.tensors) {
        m_tensors.emplace(tensor.name, &tensor);
        for (const std::string& alias : tensor.aliases)
            m_tensors.emplace(alias, &tensor);
    }
}

const Tensor* TensorsByName::find(std::string_view name) const {
    const auto found = m_tensors.find(name);
    return found == m_tensors.end() ? nullptr : found->second;
}

PiecesByFile::PiecesByFile(const Layout& layout) : m_listed(layout.files.size()), m_shards(layout.files.size()) {
    const auto add = [this](LocatedPiece located) {
        const Placement& placement = located.part->placement;
        if (const Shards* shards = placement.shards()) {
            const auto [users, isNew] = m_users.try_emplace(shards);
            users->second.push_back({located, placement.shardsUsed()});
            for (Index shard = 0; isNew && shard < std::ssize(*shards); ++shard)
                m_shards[(*shards)[shard].file].push_back({&users->second, shard});
            return;
        }
        placement.forEachPiece([&](const Piece& piece) {
            located.piece = piece;
            m_listed[piece.address.file].push_back(located);
        });
    };
    for (const Tensor& tensor : layout.tensors)
        for (const Content& content : tensor.contents)
            for (std::size_t replica = 0; replica < content.replicas.size(); ++replica)
                for (const Part& part : content.replicas[replica])
                    add({&tensor, &content, replica, &part});
}

std::vector<LocatedPiece> PiecesByFile::in(FileId file) const {
    std::vector<LocatedPiece> pieces = m_listed[file];
    for (const ShardUse& use : m_shards[file])
        for (const auto& [located, shards] : *use.users)
            if (use.shard >= shards.begin && use.shard < shards.end)
                pieces.emplace_back(located).piece = located.part->placement.pieceInShard(use.shard);
    std::ranges::stable_sort(pieces, {}, [](const LocatedPiece& located) {
        return std::pair(located.piece.address.record, located.piece.address.element);
    });
    return pieces;
}

std::optional<LocatedPiece> pieceHolding(const Tensor& tensor, const Content& content, Index element,
                                         std::size_t replica) {
    std::optional<LocatedPiece> found;
    if (replica >= content.replicas.size() || element < 0 || element >= elementsOf(tensor.shape))
        return found;
    const Box cell{unflatten(element, tensor.shape), Shape(tensor.shape.size(), 1)};
    OverlapFinder().forEach(content.replicas[replica], cell, [&](const Overlap& overlap) {
        found = LocatedPiece{&tensor, &content, replica, &overlap.part, overlap.piece};
    });
    return found;
}

} // namespace shardscope
