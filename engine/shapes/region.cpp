#include "engine/shapes/region.h"

#include <fmt/format.h>

#include <array>

namespace shardscope {

Index elementsOf(const Shape& shape) {
    // Empty axes are left out of the check, so that the strides of an empty tensor cannot overflow either.
    Index count = 1;
    bool empty = false;
    for (const Index size : shape) {
        if (size < 0)
            refuse("the shape {} has a negative size", formatShape(shape));
        empty |= size == 0;
        count = checkedMultiply(count, std::max<Index>(size, 1));
    }
    return empty ? 0 : count;
}

Shape contiguousStrides(const Shape& shape) {
    Shape strides(shape.size(), 1);
    for (std::size_t axis = shape.size(); axis > 1; --axis)
        strides[axis - 2] = checkedMultiply(strides[axis - 1], std::max<Index>(shape[axis - 1], 1));
    return strides;
}

Shape unflatten(Index flat, const Shape& shape) {
    Shape position(shape.size());
    for (std::size_t axis = shape.size(); axis > 0 && flat > 0; --axis) {
        position[axis - 1] = flat % shape[axis - 1];
        flat /= shape[axis - 1];
    }
    return position;
}

std::string formatShape(const Shape& shape) {
    return fmt::format("[{}]", fmt::join(shape, ", "));
}

Box fullBox(const Shape& shape) {
    return {Shape(shape.size(), 0), shape};
}

std::optional<Box> intersect(const Box& a, const Box& b) {
    const auto along = [&](std::size_t axis) {
        return intersect(Range{a.offset[axis], a.offset[axis] + a.size[axis]},
                         Range{b.offset[axis], b.offset[axis] + b.size[axis]});
    };
    for (std::size_t axis = 0; axis < a.size.size(); ++axis)
        if (along(axis).empty())
            return std::nullopt;
    Box common = a;
    for (std::size_t axis = 0; axis < a.size.size(); ++axis) {
        common.offset[axis] = along(axis).begin;
        common.size[axis] = along(axis).size();
    }
    return common;
}

std::vector<Box> boxesOf(Range range, const Shape& shape) {
    std::vector<Box> boxes;
    const Shape strides = contiguousStrides(shape);
    while (!range.empty()) {
        if (shape.empty())
            return {Box()};
        // The box steps along the outermost axis on which at least one full step fits.
        std::size_t axis = 0;
        while (range.begin % strides[axis] != 0 || range.size() < strides[axis])
            ++axis;
        Box box{unflatten(range.begin, shape), shape};
        std::fill_n(box.size.begin(), axis, 1);
        box.size[axis] = std::min(range.size() / strides[axis], shape[axis] - box.offset[axis]);
        range.begin += box.size[axis] * strides[axis];
        boxes.push_back(std::move(box));
    }
    return boxes;
}

SlicePtr fullSlice(const Shape& shape) {
    // A model has few shapes and many tensors, which then share their slices.
    thread_local std::array<SlicePtr, 61> recent;
    std::size_t hash = 0;
    for (const Index size : shape)
        hash = hash * 31 + static_cast<std::size_t>(size);
    SlicePtr& slice = recent[hash % recent.size()];
    return slice && slice->shape == shape ? slice : slice = boxSlice(fullBox(shape));
}

SlicePtr boxSlice(const Box& box) {
    return std::make_shared<const Slice>(Slice{box.size, {{Shape(box.size.size(), 0), box}}});
}

bool isFull(const Slice& slice, const Shape& logical) {
    return slice.shape == logical && slice.blocks.size() == 1 && slice.blocks.front().box.size == logical;
}

std::vector<Block> blocksIn(const Slice& slice, Range range) {
    std::vector<Block> blocks;
    for (const Box& held : boxesOf(range, slice.shape)) {
        for (const Block& block : slice.blocks) {
            std::optional<Box> common = intersect(held, Box{block.local, block.box.size});
            if (!common)
                continue;
            Block found{common->offset, std::move(*common)};
            for (std::size_t axis = 0; axis < slice.shape.size(); ++axis)
                found.box.offset[axis] += block.box.offset[axis] - block.local[axis];
            blocks.push_back(std::move(found));
        }
    }
    return blocks;
}

} // namespace shardscope
