#pragma once

// These operations move elements, and change no bit of them.

#include "engine/edits/operand.h"

namespace shardscope {

/// A box of a mosaic, and where it starts in the operand that fills it. Their last axes correspond, so a matrix can
/// fill one layer of a stack, or come from one.
struct MosaicTile {
    Box box;
    Operand operand;
    Shape from;
};

/// The tiles must cover the shape exactly once. The result has the role and type of the first.
Operand mosaic(const Shape& shape, std::vector<MosaicTile> tiles);

Operand cropped(const Operand& operand, std::size_t axis, Range range);
/// The operands must agree on all other axes.
Operand concatenated(const std::vector<Operand>& operands, std::size_t axis);
Operand reshaped(const Operand& operand, Shape shape);
/// Axis i of the result is axis `axes[i]` of the operand.
Operand permuted(const Operand& operand, std::vector<std::size_t> axes);

} // namespace shardscope
