#pragma once

// The geometry of resharding: which pieces hold a box of a logical tensor.

#include "engine/layout/layout.h"

#include <unordered_map>

namespace shardscope {

/// A box of the logical tensor that lies in one piece.
struct Overlap {
    const Part& part;
    const Piece& piece;
    const Box& box;
    /// Of the box's first element in its record, and from there along each axis. Both in elements.
    Index element;
    const Shape& strides;
};

/// Keeps the blocks of replicas with many parts sorted, so that a look-up does not visit them all. One per thread.
class OverlapFinder {
public:
    void forEach(const Replica& replica, const Box& box, const std::function<void(const Overlap&)>& visit);

private:
    struct Entry {
        const Part* part;
        const Block* block;
        /// The furthest end, along axis 0, of this block and all before it.
        Index reach;
    };
    const std::vector<Entry>& sortedBlocks(const Replica& replica);

    std::unordered_map<const Replica*, std::vector<Entry>> m_sorted;
};

/// The replica's only part, if its flat positions are those of the logical tensor; otherwise nullptr.
const Part* flatPart(const Replica& replica, const Shape& logical);

Index dot(const Shape& position, const Shape& strides);

} // namespace shardscope
