#include "engine/edits/flat_expression.h"

#include "engine/layout/overlap.h"

#include <cstring>

namespace shardscope {
namespace {

class Concatenate : public FlatExpression {
public:
    explicit Concatenate(std::vector<Tensor> parts) : m_parts(std::move(parts)) {
        for (const Tensor& part : m_parts)
            m_starts.push_back(checkedAdd(m_starts.back(), elementsOf(part.shape)));
    }

    std::vector<Values> inputs(const Values&) const override {
        std::vector<Values> inputs;
        for (const Tensor& part : m_parts)
            inputs.push_back({part, part.contents.front()});
        return inputs;
    }

private:
    void evaluateFlat(const Values&, TensorReader& reader, Range range, DType as, std::byte* out) const override {
        for (auto at = std::ranges::upper_bound(m_starts, range.begin) - m_starts.begin() - 1; m_starts[at] < range.end;
             ++at) {
            const Range common = intersect(range, {m_starts[at], m_starts[at + 1]});
            reader.read({m_parts[at], m_parts[at].contents.front()},
                        Range{common.begin - m_starts[at], common.end - m_starts[at]}, as,
                        out + bytesOf(as, common.begin - range.begin));
        }
    }

    std::vector<Tensor> m_parts;
    std::vector<Index> m_starts{0};
};

} // namespace

void FlatExpression::evaluate(const Values& values, TensorReader& reader, const Slice& slice, Range range, DType as,
                              std::byte* out) const {
    const Shape& shape = values.tensor.shape;
    if (isFull(slice, shape))
        return evaluateFlat(values, reader, range, as, out);
    std::memset(out, 0, bytesOf(as, range.size()));
    const Shape strides = contiguousStrides(shape);
    const Shape localStrides = contiguousStrides(slice.shape);
    for (const Block& block : blocksIn(slice, range)) {
        // A run is contiguous both in the tensor and in the slice.
        Index run = 1;
        for (std::size_t axis = shape.size(); axis-- > 0 && strides[axis] == run && localStrides[axis] == run;)
            run *= block.box.size[axis];
        for (Index at = 0, count = elementsOf(block.box.size); at < count; at += run) {
            const Shape index = unflatten(at, block.box.size);
            const Index first = dot(block.box.offset, strides) + dot(index, strides);
            const Index place = dot(block.local, localStrides) + dot(index, localStrides) - range.begin;
            evaluateFlat(values, reader, {first, first + run}, as, out + bytesOf(as, place));
        }
    }
}

Content concatenate(std::vector<Tensor> parts) {
    const Content& first = parts.front().contents.front();
    Content content{.role = first.role, .dtype = first.dtype, .combine = Combine::Computed};
    content.expression = std::make_shared<const Concatenate>(std::move(parts));
    return content;
}

} // namespace shardscope
