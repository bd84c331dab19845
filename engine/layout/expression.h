#pragma once

// Computed content is stored in no file. It is worked out region by region while it is read.

#include "engine/layout/tensor_reader.h"

namespace shardscope {

/// It is immutable, so layouts and threads share one. `values` are those of the content that holds the expression.
class Expression {
public:
    virtual ~Expression() = default;

    /// Does what TensorReader::read() does for stored values, and reads its inputs through `reader`.
    virtual void evaluate(const Values& values, TensorReader& reader, const Slice& slice, Range range, DType as,
                          std::byte* out) const = 0;
    /// Plans and checks follow these to the stored values.
    virtual std::vector<Values> inputs(const Values& values) const = 0;
};

/// Gives null if the values are stored. Asking for one stored replica passes by the expression that combines them.
inline const Expression* expressionOf(const Values& values) {
    const Content& content = values.content;
    const bool isStored = content.combine != Combine::Computed || (values.replica && !content.replicas.empty());
    return isStored ? nullptr : content.expression.get();
}

/// Calls `visit` with all stored values that reading these would read.
template <class Visit>
void forEachStoredInput(const Values& values, const Visit& visit) {
    if (const Expression* expression = expressionOf(values))
        for (const Values& input : expression->inputs(values))
            forEachStoredInput(input, visit);
    else
        visit(values);
}

} // namespace shardscope
