#include "engine/edits/rearrange.h"

#include "engine/layout/overlap.h"
#include "engine/support/task.h"

#include <cstring>

namespace shardscope {
namespace {

class Mosaic : public BoxOperation {
public:
    explicit Mosaic(std::vector<MosaicTile> tiles) : BoxOperation(operandsOf(tiles)), m_tiles(std::move(tiles)) {}
    bool keepsPositions() const override { return false; }

private:
    static std::vector<Operand> operandsOf(const std::vector<MosaicTile>& tiles) {
        std::vector<Operand> operands;
        for (const MosaicTile& tile : tiles)
            if (operands.empty() || &operands.back().content() != &tile.operand.content())
                operands.push_back(tile.operand);
        return operands;
    }

    void evaluateBox(const Values&, TensorReader& reader, const Box& box, DType as, std::byte* out) const override {
        const Shape strides = contiguousStrides(box.size);
        for (const MosaicTile& tile : m_tiles) {
            std::optional<Box> common = intersect(tile.box, box);
            if (!common)
                continue;
            std::byte* const place = out + bytesOf(as, dot(common->offset, strides) - dot(box.offset, strides));
            for (std::size_t axis = 0; axis < strides.size(); ++axis)
                common->offset[axis] += tile.from[axis] - tile.box.offset[axis];
            fillBox(common->size, strides, as, place,
                    [&](std::byte* to) { reader.read(tile.operand, *common, as, to); });
        }
    }

    std::vector<MosaicTile> m_tiles;
};

class Reshape : public FlatOperation {
public:
    using FlatOperation::FlatOperation;

private:
    void evaluateFlat(const Values&, TensorReader& reader, Range range, DType as, std::byte* out) const override {
        reader.read(m_operands.front(), range, as, out);
    }
};

/// Copies a strided box into row-major order. The axis that is contiguous in the source is walked in tiles together
/// with the last one, so that both sides stay in the cache.
template <std::size_t Width>
void gatherStrided(const std::byte* from, const Shape& size, const Shape& strides, std::byte* to) {
    constexpr Index tile = 16;
    const std::size_t last = size.size() - 1;
    std::size_t across = 0;
    for (std::size_t axis = 0; axis < last; ++axis)
        across = strides[axis] == 1 && size[axis] > 1 ? axis : across;
    const Shape own = contiguousStrides(size);
    Shape others = size;
    others[across] = others[last] = 1;
    const Index rows = size[across], columns = size[last];
    const Index rowStep = strides[across], columnStep = strides[last], rowLength = own[across];
    for (Index outer = 0, count = elementsOf(others); outer < count; ++outer) {
        const Shape index = unflatten(outer, others);
        const std::byte* source = from + dot(index, strides) * Width;
        std::byte* target = to + dot(index, own) * Width;
        for (Index top = 0; top < rows; top += tile)
            for (Index left = 0; left < columns; left += tile)
                for (Index row = top; row < std::min(top + tile, rows); ++row)
                    for (Index column = left, end = std::min(left + tile, columns); column < end; ++column)
                        std::memcpy(target + (row * rowLength + column) * Width,
                                    source + (row * rowStep + column * columnStep) * Width, Width);
    }
}

/// A few rows of the result are a few columns of every row of the operand, so a wide band of them is read at once.
class Permute : public FlatOperation {
public:
    Permute(const Operand& operand, std::vector<std::size_t> axes)
        : FlatOperation({operand}), m_axes(std::move(axes)) {}
    bool keepsPositions() const override { return false; }

private:
    void evaluateFlat(const Values& values, TensorReader& reader, Range range, DType as,
                      std::byte* out) const override {
        const Shape& shape = values.tensor.shape;
        const Index most = std::clamp<Index>((32 << 20) / workerCount(), 1 << 20, 8 << 20) / bytesOf(as, 1);
        const Shape strides = contiguousStrides(shape);
        const Index row = *std::ranges::find_if(strides, [&](Index stride) { return stride <= most; });
        const Index length = most / row * row;
        for (Index first = range.begin / length * length; first < range.end; first += length) {
            const Range band{first, std::min(first + length, elementsOf(shape))};
            const std::byte* bytes = reader.cached({this, first, as}, bytesOf(as, band.size()), [&](std::byte* to) {
                for (const Box& box : boxesOf(band, shape))
                    gather(reader, box, as, to + bytesOf(as, dot(box.offset, strides) - first));
            });
            const Range common = intersect(band, range);
            std::memcpy(out + bytesOf(as, common.begin - range.begin), bytes + bytesOf(as, common.begin - first),
                        bytesOf(as, common.size()));
        }
    }

    void gather(TensorReader& reader, const Box& box, DType as, std::byte* to) const {
        Box source = box;
        for (std::size_t axis = 0; axis < m_axes.size(); ++axis) {
            source.offset[m_axes[axis]] = box.offset[axis];
            source.size[m_axes[axis]] = box.size[axis];
        }
        const auto stored = std::make_unique_for_overwrite<std::byte[]>(bytesOf(as, elementsOf(box.size)));
        reader.read(m_operands.front(), source, as, stored.get());
        const Shape own = contiguousStrides(source.size);
        Shape strides;
        for (const std::size_t axis : m_axes)
            strides.push_back(own[axis]);
        const Index width = bytesOf(as, 1);
        (width == 1   ? gatherStrided<1>
         : width == 2 ? gatherStrided<2>
         : width == 4 ? gatherStrided<4>
         : width == 8 ? gatherStrided<8>
                      : gatherStrided<16>)(stored.get(), box.size, strides, to);
    }

    std::vector<std::size_t> m_axes;
};

} // namespace

Operand mosaic(const Shape& shape, std::vector<MosaicTile> tiles) {
    const Operand first = tiles.front().operand;
    return first.with(std::make_shared<const Mosaic>(std::move(tiles)), shape, first.dtype());
}

Operand cropped(const Operand& operand, std::size_t axis, Range range) {
    Shape shape = operand.shape();
    Shape from(shape.size());
    shape[axis] = range.size();
    from[axis] = range.begin;
    return mosaic(shape, {{fullBox(shape), operand, std::move(from)}});
}

Operand concatenated(const std::vector<Operand>& operands, std::size_t axis) {
    Shape shape = operands.front().shape();
    shape[axis] = 0;
    std::vector<MosaicTile> tiles;
    for (const Operand& operand : operands) {
        tiles.push_back({fullBox(operand.shape()), operand, Shape(shape.size())});
        tiles.back().box.offset[axis] = shape[axis];
        shape[axis] = checkedAdd(shape[axis], operand.shape()[axis]);
    }
    return mosaic(shape, std::move(tiles));
}

Operand reshaped(const Operand& operand, Shape shape) {
    return operand.with(std::make_shared<const Reshape>(std::vector{operand}), std::move(shape), operand.dtype());
}

Operand permuted(const Operand& operand, std::vector<std::size_t> axes) {
    if (std::ranges::is_sorted(axes))
        return operand;
    Shape shape;
    for (const std::size_t axis : axes)
        shape.push_back(operand.shape()[axis]);
    return operand.with(std::make_shared<const Permute>(operand, std::move(axes)), std::move(shape), operand.dtype());
}

} // namespace shardscope
