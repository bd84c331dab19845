#pragma once

#include "engine/layout/layout.h"

namespace shardscope {

struct OwnedRange {
    int rank = 0;
    Range range;
};

/// Cuts a range of the flattened tensor by the rank whose file holds it in the first replica, in ascending order.
std::vector<OwnedRange> ownersOf(const Layout& layout, const Tensor& tensor, const Content& content, Range range);

/// Sets the finding's tensor, role and elements, and the file and rank that hold the element `at`.
void locate(Finding& finding, const Layout& layout, const Tensor& tensor, const Content& content, Range elements,
            Index at, std::size_t replica = 0);

} // namespace shardscope
