#include "engine/edits/arithmetic.h"

#include "engine/edits/cast.h"
#include "engine/edits/rearrange.h"
#include "kernels/sums.h"

#include <cstring>
#include <mutex>
#include <numeric>

namespace shardscope {
namespace {

class Zeros : public Operation {
public:
    Zeros() : Operation(std::vector<Operand>()) {}
    void evaluate(const Values&, TensorReader&, const Slice&, Range range, DType as, std::byte* out) const override {
        std::memset(out, 0, bytesOf(as, range.size()));
    }
};

class Round : public Operation {
public:
    Round(const Operand& operand, DType dtype)
        : Operation({operand}), m_cast(castTo(dtype, Values(operand).tensor, operand.content())) {}

    void evaluate(const Values& values, TensorReader& reader, const Slice& slice, Range range, DType as,
                  std::byte* out) const override {
        reader.read({values.tensor, m_cast}, slice, range, as, out);
    }

private:
    Content m_cast;
};

class WeightedMean : public ElementOperation<WeightedMean> {
public:
    WeightedMean(std::vector<Operand> operands, std::vector<double> weights)
        : ElementOperation(std::move(operands)), m_weights(std::move(weights)),
          m_factor(1 / std::accumulate(m_weights.begin(), m_weights.end(), 0.0)) {}

    // A sum that starts from a negative zero keeps the sign of a zero.
    void compute(const Region& region, std::vector<float>& result) const {
        std::vector sums(region.range.size(), -0.0);
        for (std::size_t term = 0; term < m_operands.size(); ++term) {
            region.read(m_operands[term], result);
            kernels::addScaled(result, m_weights[term], sums.data());
        }
        kernels::roundScaled(sums, m_factor, result.data());
    }

    /// Doubles have no wider sum, so they add up their distances from the first. Equal values then stay as they are.
    void compute(const Region& region, std::vector<double>& result) const {
        region.read(m_operands.front(), result);
        const std::vector<double> first = result;
        std::vector<double> next;
        for (std::size_t term = 1; term < m_operands.size(); ++term) {
            region.read(m_operands[term], next);
            for (std::size_t i = 0; i < next.size(); ++i)
                result[i] += next[i] == first[i] ? 0 : (next[i] - first[i]) * m_weights[term] * m_factor;
        }
    }

private:
    std::vector<double> m_weights;
    double m_factor;
};

class PlusProduct : public BoxOperation {
public:
    PlusProduct(std::vector<Operand> operands, float scale) : BoxOperation(std::move(operands)), m_scale(scale) {}

private:
    void evaluateBox(const Values& values, TensorReader& reader, const Box& box, DType as,
                     std::byte* out) const override {
        const Index inner = m_operands[1].shape()[1];
        const Index rows = box.size[0];
        const Index columns = box.size[1];
        const auto readInto = [&](std::size_t operand, const Box& part, std::byte* to) {
            reader.read(m_operands[operand], part, DType::F32, to);
        };
        std::vector<float> result(rows * columns);
        std::vector<float> left(rows * inner);
        readInto(0, box, reinterpret_cast<std::byte*>(result.data()));
        readInto(1, {{box.offset[0], 0}, {rows, inner}}, reinterpret_cast<std::byte*>(left.data()));
        // Every row needs all of the right matrix, which is read in strips if its rank is high.
        const Index widest = std::max<Index>((1 << 20) / std::max<Index>(inner, 1), 64);
        std::vector<float> right;
        for (Index at = 0; at < columns; at += widest) {
            const Index width = std::min(widest, columns - at);
            right.resize(inner * width);
            readInto(2, {{0, box.offset[1] + at}, {inner, width}}, reinterpret_cast<std::byte*>(right.data()));
            kernels::addProduct(
                left.data(), right.data(),
                {static_cast<std::size_t>(rows), static_cast<std::size_t>(inner), static_cast<std::size_t>(width)},
                m_scale, result.data() + at, columns);
        }
        storeResult<float>(values, result, as, out);
    }

    float m_scale;
};

class MeanRows : public BoxOperation {
public:
    using BoxOperation::BoxOperation;
    bool keepsPositions() const override { return false; }

private:
    /// The operand is a matrix, and a box of the result is a run of its columns.
    void evaluateBox(const Values& values, TensorReader& reader, const Box& box, DType as,
                     std::byte* out) const override {
        const std::scoped_lock lock(m_mutex);
        if (m_mean.empty())
            m_mean = measure(reader);
        for (Index row = 0; row < box.size[0]; ++row)
            storeResult<double>(values, std::span(m_mean).subspan(box.offset[1], box.size[1]), as,
                                out + bytesOf(as, row * box.size[1]));
    }

    std::vector<double> measure(TensorReader& reader) const {
        const Operand& matrix = m_operands.front();
        const Index rows = matrix.shape()[0];
        const Index columns = matrix.shape()[1];
        const Index step = std::max<Index>((1 << 17) / columns, 1);
        std::vector<double> sums(columns);
        std::vector<float> some(step * columns);
        for (Index first = 0; first < rows; first += step) {
            const Index count = std::min(step, rows - first);
            reader.read(matrix, {first * columns, (first + count) * columns}, some.data());
            for (Index row = 0; row < count; ++row)
                kernels::addScaled(std::span(some).subspan(row * columns, columns), 1, sums.data());
        }
        for (double& sum : sums)
            sum /= static_cast<double>(rows);
        return sums;
    }

    mutable std::mutex m_mutex;
    mutable std::vector<double> m_mean;
};

} // namespace

Operand zerosLike(const Operand& like, Shape shape) {
    return like.with(std::make_shared<const Zeros>(), std::move(shape), like.dtype());
}

Operand roundedTo(const Operand& operand, DType dtype) {
    return operand.with(std::make_shared<const Round>(operand, dtype), operand.shape(), dtype);
}

Operand weightedMean(std::vector<Operand> operands, std::vector<double> weights, DType dtype) {
    const Operand last = operands.back();
    return last.with(std::make_shared<const WeightedMean>(std::move(operands), std::move(weights)), last.shape(),
                     dtype);
}

Operand plusProduct(const Operand& base, const Operand& left, const Operand& right, float scale) {
    return base.with(std::make_shared<const PlusProduct>(std::vector{base, left, right}, scale));
}

Operand meanRows(const Operand& operand, Index rows) {
    Shape shape = operand.shape();
    const Index columns = elementsOf(shape) / shape.front();
    const Operand matrix = reshaped(operand, {shape.front(), columns});
    shape.front() = rows;
    return reshaped(matrix.with(std::make_shared<const MeanRows>(std::vector{matrix}), {rows, columns}, matrix.dtype()),
                    std::move(shape));
}

} // namespace shardscope
