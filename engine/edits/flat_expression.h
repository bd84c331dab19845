#pragma once

#include "engine/layout/expression.h"

namespace shardscope {

/// An expression that works on ranges of the flattened tensor. Any other region is cut into such ranges.
class FlatExpression : public Expression {
public:
    void evaluate(const Values& values, TensorReader& reader, const Slice& slice, Range range, DType as,
                  std::byte* out) const final;

private:
    virtual void evaluateFlat(const Values& values, TensorReader& reader, Range range, DType as,
                              std::byte* out) const = 0;
};

/// Lays tensors end to end. Each has one content, and those have the same role and type.
Content concatenate(std::vector<Tensor> parts);

} // namespace shardscope
