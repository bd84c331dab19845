#pragma once

// Resharding comes down to finding the pieces that hold a box of a logical tensor.

#include "engine/layout/layout.h"

#include <unordered_map>

namespace shardscope {

/// A box of the logical tensor that lies in one piece.
struct Overlap {
    const Part& part;
    const Piece& piece;
    const Box& box;
    /// The box starts at this element of its record. The strides count elements too.
    Index element;
    const Shape& strides;
};

/// Sorts the blocks of replicas with many parts, so that a look-up does not visit them all. Each thread needs its own.
class OverlapFinder {
public:
    void forEach(const Replica& replica, const Box& box, const std::function<void(const Overlap&)>& visit);

private:
    struct Entry {
        const Part* part;
        const Block* block;
        /// No block up to this one ends further along axis 0.
        Index reach;
    };
    const std::vector<Entry>& sortedBlocks(const Replica& replica);

    std::unordered_map<const Replica*, std::vector<Entry>> m_sorted;
};

/// Returns the replica's only part if its flat positions are those of the logical tensor, and otherwise null.
const Part* flatPart(const Replica& replica, const Shape& logical);

Index dot(const Shape& position, const Shape& strides);

} // namespace shardscope
