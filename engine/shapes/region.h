#pragma once

// Regions say which elements, as opposed to which bytes. Flattening is row-major.

#include "engine/support/arithmetic.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace shardscope {

using Shape = std::vector<Index>;

/// Checks for negative sizes and overflow. A shape without axes has one element.
Index elementsOf(const Shape& shape);
Shape contiguousStrides(const Shape& shape);
Shape unflatten(Index flat, const Shape& shape);
/// Returns a text such as "[37, 12]".
std::string formatShape(const Shape& shape);

struct Range {
    Index begin = 0;
    Index end = 0;
    Index size() const { return end - begin; }
    bool empty() const { return end <= begin; }
    bool operator==(const Range&) const = default;
};

inline Range intersect(Range a, Range b) {
    const Index begin = std::max(a.begin, b.begin);
    return {begin, std::max(begin, std::min(a.end, b.end))};
}

struct Box {
    Shape offset;
    Shape size;
    bool operator==(const Box&) const = default;
};

Box fullBox(const Shape& shape);
std::optional<Box> intersect(const Box& a, const Box& b);
/// Cuts a range of the flattened shape into at most 2 x axes - 1 boxes, in order.
std::vector<Box> boxesOf(Range range, const Shape& shape);

/// Part of a slice that is a box of the logical tensor.
struct Block {
    /// The box starts here in the slice.
    Shape local;
    Box box;
    bool operator==(const Block&) const = default;
};

/// The tensor that one model-parallel rank holds, or one DCP chunk. A gated MLP's slice has two blocks. Elements in no
/// block are padding, as past the end of a vocabulary.
struct Slice {
    Shape shape;
    std::vector<Block> blocks;
    bool operator==(const Slice&) const = default;
};
using SlicePtr = std::shared_ptr<const Slice>;

SlicePtr fullSlice(const Shape& shape);
SlicePtr boxSlice(const Box& box);
/// Tells whether flat positions in the slice are flat positions in a logical tensor of that shape.
bool isFull(const Slice& slice, const Shape& logical);
/// Returns the blocks of the logical tensor within a range of the flattened slice.
std::vector<Block> blocksIn(const Slice& slice, Range range);

} // namespace shardscope
