#pragma once

// These indices point into a Layout, which must outlive them and stay unchanged.

#include "engine/layout/layout.h"

#include <unordered_map>

namespace shardscope {

class TensorsByName {
public:
    explicit TensorsByName(const Layout& layout);
    /// Finds a tensor by name or alias, or returns null.
    const Tensor* find(std::string_view name) const;

private:
    std::unordered_map<std::string_view, const Tensor*> m_tensors;
};

/// A piece with everything that it belongs to.
struct LocatedPiece {
    const Tensor* tensor = nullptr;
    const Content* content = nullptr;
    std::size_t replica = 0;
    const Part* part = nullptr;
    Piece piece;
};

/// Lists a file's pieces on demand. It costs memory by tensors and files, not by pieces.
class PiecesByFile {
public:
    explicit PiecesByFile(const Layout& layout);
    /// Returns the pieces in order of record and offset. Those of a missing file have record -1.
    std::vector<LocatedPiece> in(FileId file) const;

private:
    struct User {
        LocatedPiece located;
        /// The range is kept here so that listing a file does not chase the pointers of every other file's tensors.
        Range shards;
    };
    struct ShardUse {
        const std::vector<User>* users;
        Index shard;
    };
    std::vector<std::vector<LocatedPiece>> m_listed;
    std::vector<std::vector<ShardUse>> m_shards;
    std::unordered_map<const Shards*, std::vector<User>> m_users;
};

/// Finds the piece of one replica that holds a flat element of the logical tensor.
std::optional<LocatedPiece> pieceHolding(const Tensor& tensor, const Content& content, Index element,
                                         std::size_t replica = 0);

} // namespace shardscope
