#include "engine/edits/operand.h"

#include "engine/layout/overlap.h"

#include <cmath>
#include <cstring>

namespace shardscope {
namespace {

constexpr Index deepestExpression = 200;
constexpr Index largestExpression = 100'000;

} // namespace

Operand::Operand(const Tensor& tensor, Content content)
    : m_tensor(std::make_shared<const Tensor>(
          Tensor{.name = tensor.name, .shape = tensor.shape, .contents = {std::move(content)}})) {}

Operand Operand::with(std::shared_ptr<const Expression> expression, Shape shape, DType dtype) const {
    return {
        {.name = name(), .shape = std::move(shape)},
        {.role = content().role, .dtype = dtype, .combine = Combine::Computed, .expression = std::move(expression)}};
}

Operation::Operation(std::vector<Operand> operands) : m_operands(std::move(operands)) {
    for (const Operand& operand : m_operands) {
        const auto* inner = dynamic_cast<const Operation*>(operand.content().expression.get());
        m_depth = std::max(m_depth, inner ? inner->m_depth + 1 : 1);
        m_size += inner ? inner->m_size : 1;
    }
    if (m_depth > deepestExpression || m_size > largestExpression)
        refuse("too many edits build on each other in {}; write the result of some of them first",
               m_operands.front().name());
}

void BoxOperation::evaluate(const Values& values, TensorReader& reader, const Slice& slice, Range range, DType as,
                            std::byte* out) const {
    if (!isFull(slice, values.tensor.shape))
        std::memset(out, 0, bytesOf(as, range.size()));
    const Shape strides = contiguousStrides(slice.shape);
    for (const Block& block : blocksIn(slice, range))
        fillBox(block.box.size, strides, as, out + bytesOf(as, dot(block.local, strides) - range.begin),
                [&](std::byte* to) { evaluateBox(values, reader, block.box, as, to); });
}

void FlatOperation::evaluate(const Values& values, TensorReader& reader, const Slice& slice, Range range, DType as,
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

void fillBox(const Shape& size, const Shape& strides, DType dtype, std::byte* out,
             const std::function<void(std::byte*)>& fill) {
    const Index count = elementsOf(size);
    Index run = 1;
    for (std::size_t axis = size.size(); axis-- > 0 && (strides[axis] == run || size[axis] == 1);)
        run *= size[axis];
    if (run == count)
        return fill(out);
    const auto box = std::make_unique_for_overwrite<std::byte[]>(bytesOf(dtype, count));
    fill(box.get());
    for (Index at = 0; at < count; at += run)
        std::memcpy(out + bytesOf(dtype, dot(unflatten(at, size), strides)), box.get() + bytesOf(dtype, at),
                    bytesOf(dtype, run));
}

template <class Real>
void storeResult(const Values& values, std::span<const Real> result, DType as, std::byte* out) {
    convertElements(dtypeOfReal<Real>, std::as_bytes(result).data(), as, out, std::ssize(result));
    if (!canOverflow(dtypeOfReal<Real>, as) || !holdsInfinity(as, out, std::ssize(result)))
        return;
    for (Index i = 0; i < std::ssize(result); ++i)
        if (std::isfinite(result[i]) && holdsInfinity(as, out + bytesOf(as, i), 1))
            fail("the edited {} ({}) holds {}, which would become infinite as {}", values.tensor.name,
                 values.content.role, result[i], nameOf(as));
}

template void storeResult(const Values&, std::span<const float>, DType, std::byte*);
template void storeResult(const Values&, std::span<const double>, DType, std::byte*);

} // namespace shardscope
