#pragma once

// Edits build expressions from operands. An operand owns its inputs, so it outlives the layout that it came from.

#include "engine/layout/expression.h"

namespace shardscope {

/// One role of a tensor, stored or computed. Copies share it.
class Operand {
public:
    Operand(const Tensor& tensor, Content content);

    const std::string& name() const { return m_tensor->name; }
    const Shape& shape() const { return m_tensor->shape; }
    const Content& content() const { return m_tensor->contents.front(); }
    DType dtype() const { return content().dtype; }
    operator Values() const { return {*m_tensor, content()}; }

    /// Gives other values under the same name and role.
    Operand with(std::shared_ptr<const Expression> expression, Shape shape, DType dtype) const;
    Operand with(std::shared_ptr<const Expression> expression) const {
        return with(std::move(expression), shape(), dtype());
    }

private:
    std::shared_ptr<const Tensor> m_tensor;
};

/// An expression over operands. It refuses to grow so deep or so large that reading it would not end.
class Operation : public Expression {
public:
    explicit Operation(std::vector<Operand> operands);
    std::vector<Values> inputs(const Values&) const final { return {m_operands.begin(), m_operands.end()}; }

protected:
    const std::vector<Operand> m_operands;

private:
    Index m_depth = 1;
    Index m_size = 1;
};

/// An operation that works on ranges of the flattened tensor. Any other region is cut into such ranges.
class FlatOperation : public Operation {
public:
    using Operation::Operation;
    void evaluate(const Values& values, TensorReader& reader, const Slice& slice, Range range, DType as,
                  std::byte* out) const final;

private:
    virtual void evaluateFlat(const Values& values, TensorReader& reader, Range range, DType as,
                              std::byte* out) const = 0;
};

/// An operation that works on boxes of the tensor. Any other region is cut into boxes.
class BoxOperation : public Operation {
public:
    using Operation::Operation;
    void evaluate(const Values& values, TensorReader& reader, const Slice& slice, Range range, DType as,
                  std::byte* out) const final;

private:
    /// Fills `out` in row-major order.
    virtual void evaluateBox(const Values& values, TensorReader& reader, const Box& box, DType as,
                             std::byte* out) const = 0;
};

/// Lets `fill` write a box of this size in row-major order, and puts it at `out` in an array with these strides.
void fillBox(const Shape& size, const Shape& strides, DType dtype, std::byte* out,
             const std::function<void(std::byte*)>& fill);

template <class Real>
inline constexpr DType dtypeOfReal = sizeof(Real) == sizeof(double) ? DType::F64 : DType::F32;

/// A region of a tensor, for operations that compute each element from the same element of their operands.
struct Region {
    TensorReader& reader;
    const Slice& slice;
    Range range;

    template <class Real>
    void read(const Values& values, std::vector<Real>& into) const {
        into.resize(range.size());
        reader.read(values, slice, range, dtypeOfReal<Real>, reinterpret_cast<std::byte*>(into.data()));
    }
};

/// Rounds what an operation has computed to the type that is asked for. Fails where a finite value becomes infinite.
template <class Real>
void storeResult(const Values& values, std::span<const Real> result, DType as, std::byte* out);

/// Calls `Derived::compute(region, result)` on regions that fit the cache, with floats unless the content has doubles.
template <class Derived>
class ElementOperation : public Operation {
public:
    using Operation::Operation;
    void evaluate(const Values& values, TensorReader& reader, const Slice& slice, Range range, DType as,
                  std::byte* out) const final {
        values.content.dtype == DType::F64 ? run<double>(values, {reader, slice, range}, as, out)
                                           : run<float>(values, {reader, slice, range}, as, out);
    }

private:
    template <class Real>
    void run(const Values& values, const Region& all, DType as, std::byte* out) const {
        constexpr Index step = 1 << 15;
        std::vector<Real> result;
        for (Index at = all.range.begin; at < all.range.end; at += step) {
            static_cast<const Derived&>(*this).compute({all.reader, all.slice, intersect(all.range, {at, at + step})},
                                                       result);
            storeResult<Real>(values, result, as, out + bytesOf(as, at - all.range.begin));
        }
    }
};

} // namespace shardscope
