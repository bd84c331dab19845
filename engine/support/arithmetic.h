#pragma once

#include "engine/support/error.h"

#include <cstdint>

namespace shardscope {

/// An Index counts elements or bytes. It is signed, so that a difference cannot wrap.
using Index = std::int64_t;

inline Index checkedAdd(Index a, Index b) {
    Index sum = 0;
    if (__builtin_add_overflow(a, b, &sum))
        refuse("a size overflows 64 bits ({} + {})", a, b);
    return sum;
}

inline Index checkedMultiply(Index a, Index b) {
    Index product = 0;
    if (__builtin_mul_overflow(a, b, &product))
        refuse("a size overflows 64 bits ({} x {})", a, b);
    return product;
}

constexpr Index ceilDiv(Index count, Index parts) {
    return count / parts + (count % parts != 0 ? 1 : 0);
}

inline Index roundUp(Index count, Index multiple) {
    return checkedMultiply(ceilDiv(count, multiple), multiple);
}

} // namespace shardscope
