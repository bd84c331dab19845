#include "engine/models/tensor_slices.h"

#include "engine/edits/replica_sum.h"

#include <cmath>
#include <numeric>

namespace shardscope {
namespace {

Index sumOf(const std::vector<Index>& sizes) {
    return std::accumulate(sizes.begin(), sizes.end(), Index{0}, checkedAdd);
}

/// Each rank holds its share of every part, one after the other. What lies beyond `logical` is padding.
std::vector<SlicePtr> slicesOf(const Shape& logical, const std::vector<Shape>& shapes, int axis, const Widths& widths) {
    std::vector<Slice> slices;
    for (const Shape& shape : shapes)
        slices.push_back({shape});
    std::vector<Index> filled(shapes.size());
    Index offset = 0;
    for (const std::vector<Index>& part : widths) {
        for (std::size_t rank = 0; rank < shapes.size(); ++rank) {
            Block block{Shape(logical.size(), 0), fullBox(shapes[rank])};
            block.local[axis] = std::exchange(filled[rank], filled[rank] + part[rank]);
            block.box.offset[axis] = std::exchange(offset, offset + part[rank]);
            block.box.size[axis] = part[rank];
            if (const std::optional<Box> held = intersect(block.box, fullBox(logical)))
                slices[rank].blocks.push_back({block.local, *held});
        }
    }
    std::vector<SlicePtr> shared;
    for (Slice& slice : slices)
        shared.push_back(std::make_shared<const Slice>(std::move(slice)));
    return shared;
}

std::vector<SlicePtr> copiesOf(const Shape& logical, const std::vector<Shape>& shapes) {
    Slice slice = *fullSlice(logical);
    slice.shape = shapes.front();
    return {shapes.size(), std::make_shared<const Slice>(std::move(slice))};
}

/// Returns the logical shape: one row for each rank, or all elements in a line if the ranks' shapes differ.
Shape stack(Split& split) {
    const bool even = std::ranges::count(split.shapes, split.shapes.front()) == std::ssize(split.shapes);
    std::vector<Shape> shapes;
    Widths widths(1);
    for (Shape shape : split.shapes) {
        shape.insert(shape.begin(), 1);
        shapes.push_back(even ? shape : Shape{elementsOf(shape)});
        widths.front().push_back(shapes.back().front());
    }
    Shape logical = shapes.front();
    logical.front() = sumOf(widths.front());
    split.slices = slicesOf(logical, shapes, 0, widths);
    return logical;
}

void checkAxis(const std::string& name, const Split& split, const Shape& shape) {
    if ((split.kind == SplitKind::Axis && split.axis >= std::ssize(shape)) || (split.vocabulary && shape.empty()))
        refuse("the rule for {} cuts axis {}, and its shape is {}", name, split.axis, formatShape(shape));
}

Shape join(const std::string& name, Split& split, Widths widths, std::optional<Index> vocabularySize) {
    Shape logical = split.shapes.front();
    checkAxis(name, split, logical);
    std::vector<Index> sizes;
    for (Shape shape : split.shapes) {
        if (split.kind == SplitKind::Axis && shape.size() == logical.size())
            sizes.push_back(std::exchange(shape[split.axis], logical[split.axis]));
        if (shape != logical)
            refuse("the ranks' slices of {} have shapes that do not fit its rule: {} and {}", name,
                   formatShape(logical), formatShape(shape));
    }
    if (split.kind == SplitKind::Axis)
        logical[split.axis] = sumOf(sizes);
    if (split.vocabulary && vocabularySize) {
        if (*vocabularySize > logical.front())
            refuse("the vocabulary has {} entries, and {} only {} rows", *vocabularySize, name, logical.front());
        logical.front() = *vocabularySize;
    }
    if (split.kind != SplitKind::Axis) {
        split.slices = copiesOf(logical, split.shapes);
        return logical;
    }
    std::vector<Index> recorded(sizes.size());
    for (const std::vector<Index>& part : widths)
        for (std::size_t rank = 0; rank < sizes.size(); ++rank)
            recorded[rank] =
                part.size() == sizes.size() && part[rank] >= 0 ? checkedAdd(recorded[rank], part[rank]) : -1;
    if (!widths.empty() && recorded != sizes && sizes.size() > 1)
        refuse("the recorded widths of {} do not add up to its slices", name);
    split.slices = slicesOf(logical, split.shapes, split.axis,
                            !widths.empty() && recorded == sizes ? widths : widthsOf(name, split, sizes));
    return logical;
}

/// The sample comes from the start and the middle, as a first row may be all zeros.
std::vector<float> sampleOf(const Tensor& slice, TensorReader& reader) {
    constexpr Index windowValues = 128;
    const Content* weights = slice.find(role::weight) ? slice.find(role::weight) : slice.bestWeights();
    const Index count = weights ? elementsOf(slice.shape) : 0;
    const Index size = std::min(count, windowValues);
    std::vector<float> values(2 * size);
    if (size > 0) {
        reader.read({slice, *weights, 0}, {0, size}, values.data());
        reader.read({slice, *weights, 0}, {(count - size) / 2, (count + size) / 2}, values.data() + size);
    }
    return values;
}

} // namespace

Widths widthsOf(const std::string& name, const Split& split, const std::vector<Index>& sizeByRank) {
    const std::vector<Index> parts = split.parts.empty() ? std::vector<Index>{1} : split.parts;
    const Index total = sumOf(parts);
    Widths widths(parts.size());
    for (std::size_t part = 0; part < parts.size(); ++part) {
        for (const Index size : sizeByRank) {
            if (parts[part] < 1 || total < 1 || checkedMultiply(size, parts[part]) % total != 0)
                refuse("{} has {} along axis {} on a rank, which cannot hold parts in the ratio {}", name, size,
                       split.axis, formatShape(parts));
            widths[part].push_back(size * parts[part] / total);
        }
    }
    return widths;
}

Likeness likenessOf(const std::vector<const Tensor*>& slices, TensorReader& reader) try {
    const auto hasOtherShape = [&](const Tensor* slice) { return slice->shape != slices.front()->shape; };
    if (std::ranges::any_of(slices, hasOtherShape))
        return Likeness::Distinct;
    const std::vector<float> first = sampleOf(*slices.front(), reader);
    const bool isConstant = std::ranges::adjacent_find(first, std::not_equal_to()) == first.end();
    Likeness likeness = first.empty() ? Likeness::Unknown : Likeness::Distinct;
    for (std::size_t rank = 1; rank < slices.size() && !first.empty(); ++rank) {
        const std::vector<float> other = sampleOf(*slices[rank], reader);
        double distance = 0;
        double size = 0;
        for (std::size_t i = 0; i < other.size(); ++i) {
            distance += std::pow(double{first[i]} - other[i], 2);
            size += std::pow(double{first[i]}, 2);
        }
        // Independent slices lie further apart than they are large. Copies drift by far less than a tenth of that.
        if (!other.empty() && distance <= 0.01 * size)
            likeness = std::max(likeness, distance == 0 && !isConstant ? Likeness::Equal : Likeness::Close);
    }
    return likeness;
} catch (const Error&) {
    return Likeness::Unknown;
}

void combineCopies(SplitKind kind, Content& content) {
    if (role::isCompressionState(content.role))
        content.combine = Combine::First;
    else if (kind == SplitKind::Sum && !role::isMoment(content.role))
        sumReplicas(content);
    else if (kind != SplitKind::Replicated && kind != SplitKind::Unknown && isFloating(content.dtype))
        averageReplicas(content);
}

Tensor joinSlices(const std::vector<const Tensor*>& slices, const SplitRule& rule,
                  std::optional<Index> vocabularySize) {
    Tensor tensor = *slices.front();
    Split split = rule.split;
    for (const Tensor* slice : slices)
        split.shapes.push_back(slice->shape);
    tensor.shape =
        split.kind == SplitKind::Unknown ? stack(split) : join(tensor.name, split, rule.widths, vocabularySize);
    const bool isCut = split.kind == SplitKind::Axis || split.kind == SplitKind::Unknown;
    tensor.contents.clear();
    for (std::size_t rank = 0; rank < slices.size(); ++rank) {
        for (const Content& local : slices[rank]->contents) {
            Content& content = tensor.content(local.role, local.dtype);
            if (content.dtype != local.dtype)
                refuse("{} ({}) has different types on its tensor-parallel ranks", tensor.name, local.role);
            if (isCut)
                std::tie(content.combine, content.expression) = std::tie(local.combine, local.expression);
            else
                combineCopies(split.kind, content);
            content.replicas.resize(isCut ? std::max(content.replicas.size(), local.replicas.size()) : slices.size());
            for (std::size_t copy = 0; copy < (isCut ? local.replicas.size() : 1); ++copy) {
                Placement placement = local.replicas[copy].front().placement;
                if (!placement.strides().empty() && split.slices[rank]->shape.size() != slices[rank]->shape.size())
                    refuse("{} is a strided view, which needs a split rule", tensor.name);
                content.replicas[isCut ? copy : rank].push_back({split.slices[rank], std::move(placement)});
            }
        }
    }
    tensor.split = std::make_shared<const Split>(std::move(split));
    return tensor;
}

Split cutTensor(const Tensor& tensor, Split split, int tp, Index rows) {
    Shape shape = tensor.shape;
    checkAxis(tensor.name, split, shape);
    if (split.vocabulary)
        shape.front() = rows;
    if (split.kind != SplitKind::Axis) {
        split.shapes.assign(tp, shape);
        split.slices = copiesOf(tensor.shape, split.shapes);
        return split;
    }
    if (shape[split.axis] % tp != 0)
        refuse("--tp {} does not divide axis {} of {}, whose shape is {}", tp, split.axis, tensor.name,
               formatShape(shape));
    shape[split.axis] /= tp;
    split.shapes.assign(tp, shape);
    split.slices = slicesOf(tensor.shape, split.shapes, split.axis,
                            widthsOf(tensor.name, split, std::vector(tp, shape[split.axis])));
    return split;
}

Split cutTensor(const Tensor& tensor, Split split, const Widths& widths) {
    split.shapes.assign(widths.front().size(), tensor.shape);
    for (std::size_t rank = 0; rank < split.shapes.size(); ++rank) {
        split.shapes[rank][split.axis] = 0;
        for (const std::vector<Index>& part : widths)
            split.shapes[rank][split.axis] += part[rank];
    }
    split.slices = slicesOf(tensor.shape, split.shapes, split.axis, widths);
    return split;
}

} // namespace shardscope
