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

    std::vector<std::pair<Values, Box>> sourcesOf(const Box& box) const override {
        std::vector<std::pair<Values, Box>> sources;
        for (const MosaicTile& tile : m_tiles)
            if (const std::optional<Box> common = intersect(tile.box, box))
                sources.emplace_back(tile.operand, inOperand(tile, *common));
        return sources;
    }

private:
    static Box inOperand(const MosaicTile& tile, const Box& box) {
        Box source{tile.from, Shape(tile.from.size(), 1)};
        for (std::size_t ours = box.size.size(), theirs = tile.from.size(); ours-- > 0 && theirs-- > 0;) {
            source.offset[theirs] += box.offset[ours] - tile.box.offset[ours];
            source.size[theirs] = box.size[ours];
        }
        return source;
    }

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
            const std::optional<Box> common = intersect(tile.box, box);
            if (!common)
                continue;
            std::byte* const place = out + bytesOf(as, dot(common->offset, strides) - dot(box.offset, strides));
            fillBox(common->size, strides, as, place,
                    [&](std::byte* to) { reader.read(tile.operand, inOperand(tile, *common), as, to); });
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

/// Copies a box between two arrays with these strides. The last axis is contiguous in the target.
template <class Element>
void copyStrided(const Shape& size, const std::byte* from, const Shape& fromStrides, std::byte* to,
                 const Shape& toStrides) {
    const std::size_t last = size.size() - 1;
    std::size_t across = 0;
    for (std::size_t axis = 0; axis < last; ++axis)
        across = fromStrides[axis] == 1 && size[axis] > 1 ? axis : across;
    Shape others = size;
    others[across] = others[last] = 1;
    const Index rows = size[across], columns = size[last];
    const Index rowStep = fromStrides[across], columnStep = fromStrides[last], rowLength = toStrides[across];
    for (Index outer = 0, count = elementsOf(others); outer < count; ++outer) {
        const Shape index = unflatten(outer, others);
        const Element* source = reinterpret_cast<const Element*>(from) + dot(index, fromStrides);
        Element* target = reinterpret_cast<Element*>(to) + dot(index, toStrides);
        for (Index row = 0; row < rows; ++row, source += rowStep, target += rowLength)
#pragma GCC unroll 8
            for (Index column = 0; column < columns; ++column)
                target[column] = source[column * columnStep];
    }
}

/// A few rows of the result are a few columns of every row of the operand, so a wide band of them is read at once.
class Permute : public FlatOperation {
public:
    Permute(const Operand& operand, std::vector<std::size_t> axes)
        : FlatOperation({operand}), m_axes(std::move(axes)) {}
    bool keepsPositions() const override { return false; }
    std::vector<std::pair<Values, Box>> sourcesOf(const Box& box) const override {
        return {{m_operands.front(), inOperand(box)}};
    }

private:
    Box inOperand(const Box& box) const {
        Box source = box;
        for (std::size_t axis = 0; axis < m_axes.size(); ++axis) {
            source.offset[m_axes[axis]] = box.offset[axis];
            source.size[m_axes[axis]] = box.size[axis];
        }
        return source;
    }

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

    /// Works in strips of a few columns, which stay in the cache between being read and being spread over the rows.
    void gather(TensorReader& reader, const Box& box, DType as, std::byte* to) const {
        constexpr Index stripBytes = 256 << 10;
        const Index width = bytesOf(as, 1);
        const Index rows = elementsOf(box.size) / box.size.back();
        const Index columns = std::min(box.size.back(), std::max<Index>(stripBytes / width / rows, 16));
        const auto copy = width == 1   ? copyStrided<std::uint8_t>
                          : width == 2 ? copyStrided<std::uint16_t>
                          : width == 4 ? copyStrided<std::uint32_t>
                          : width == 8 ? copyStrided<std::uint64_t>
                                       : copyStrided<std::array<std::uint64_t, 2>>;
        const auto stored = std::make_unique_for_overwrite<std::byte[]>(rows * columns * width);
        for (Index first = 0; first < box.size.back(); first += columns) {
            Box strip = box;
            strip.offset.back() += first;
            strip.size.back() = std::min(columns, box.size.back() - first);
            const Box source = inOperand(strip);
            reader.read(m_operands.front(), source, as, stored.get());
            const Shape own = contiguousStrides(source.size);
            Shape strides;
            for (const std::size_t axis : m_axes)
                strides.push_back(own[axis]);
            copy(strip.size, stored.get(), strides, to + first * width, contiguousStrides(box.size));
        }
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
