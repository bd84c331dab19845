#pragma once

// A placement says in which bytes a flattened slice is stored.

#include "engine/shapes/region.h"

#include <functional>
#include <map>

namespace shardscope {

/// A FileId indexes Layout::files.
using FileId = std::int32_t;

/// A position in a record of a file.
struct Address {
    FileId file = 0;
    /// This indexes File::records, and is -1 if the file is missing or too damaged to tell.
    std::int32_t record = -1;
    /// This counts elements from the record's start.
    Index element = 0;
};

/// A range of a flattened slice that lies in one record.
struct Piece {
    Range range;
    Address address;
};

/// One flat buffer per data-parallel rank, shared by all the tensors that ZeRO cuts into them.
using Shards = std::vector<Address>;

/// The pieces of one slice. Regular partitions stay rules, because a large run has tens of millions of pieces.
class Placement {
public:
    /// Puts all `count` elements in one piece. `strides`, in elements for each axis, make it a non-contiguous view.
    static Placement single(Index count, Address address, Shape strides = {});
    /// The pieces must be in ascending order.
    static Placement listed(std::vector<Piece> pieces);
    /// As under ZeRO-1 and 2, the elements start at `start` of a flat group that is cut into shards of `shardSize`.
    static Placement inFlatGroup(Index count, std::shared_ptr<const Shards> shards, Index shardSize, Index start);
    /// As under ZeRO-3, every shard holds ceil(count / shards) of the elements, at `start`.
    static Placement splitEvenly(Index count, std::shared_ptr<const Shards> shards, Index start);

    /// Calls `visit` in ascending order with the pieces that overlap `range`, not clipped to it.
    void forEachPiece(Range range, const std::function<void(const Piece&)>& visit) const;
    void forEachPiece(const std::function<void(const Piece&)>& visit) const;

    /// Adds `first` to the number of every file. Placements that shared their shards still do, through `moved`.
    using MovedShards = std::map<std::shared_ptr<const Shards>, std::shared_ptr<const Shards>>;
    void renumberFiles(FileId first, MovedShards& moved);

    /// Contiguous elements have no strides.
    const Shape& strides() const { return m_strides; }
    /// Only a rule has shards.
    const Shards* shards() const { return m_shards.get(); }
    /// Returns the shards of a rule that hold elements.
    Range shardsUsed() const;
    /// `shard` must be one of shardsUsed().
    Piece pieceInShard(Index shard) const;

private:
    std::vector<Piece> m_pieces;
    Shape m_strides;
    // Element i lies in shard (m_phase + i) / m_period, at m_base + (m_phase + i) % m_period.
    std::shared_ptr<const Shards> m_shards;
    Index m_count = 0;
    Index m_period = 1;
    Index m_phase = 0;
    Index m_base = 0;
};

} // namespace shardscope
