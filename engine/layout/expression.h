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
    /// Tells whether an element comes from about the same place in the first input, so that its file can be named.
    virtual bool keepsPositions() const { return true; }
    /// An expression that only moves elements lists the boxes of its inputs that fill a box of its own.
    virtual std::vector<std::pair<Values, Box>> sourcesOf(const Box&) const { return {}; }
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

/// The stored values that a content comes from, or chiefly comes from.
struct StoredOrigin {
    Values values;
    /// Each stored element holds this many of the content's, as a byte holds two 4-bit codes.
    Index packing = 1;

    /// Values that are computed from nothing, such as a constant, have a replica without parts.
    const Replica& replica() const {
        static const Replica none;
        return expressionOf(values) ? none : values.content.replicas.at(values.replica.value_or(0));
    }
    Range storedRangeOf(Range range) const {
        return intersect({range.begin / packing, ceilDiv(range.end, packing)}, {0, elementsOf(values.tensor.shape)});
    }
};

inline StoredOrigin storedOriginOf(const Values& values) {
    const Expression* expression = expressionOf(values);
    const std::vector<Values> inputs =
        expression && expression->keepsPositions() ? expression->inputs(values) : std::vector<Values>();
    if (inputs.empty())
        return {values};
    const Values stored = storedOriginOf(inputs.front()).values;
    const Index count = std::max<Index>(elementsOf(stored.tensor.shape), 1);
    return {stored, std::max<Index>(ceilDiv(elementsOf(values.tensor.shape), count), 1)};
}

} // namespace shardscope
