#pragma once

#include "engine/analysis/values/quantity.h"

namespace shardscope {

inline constexpr Index maxValuesPerRequest = Index{1} << 20;

/// Parses "3, 0:8", ":, -1" or "[2:4]" as Python does. An axis that is left out is taken entirely.
Box parseSlice(std::string_view text, const Shape& shape);

/// Returns the values in row-major order, exact whatever their type.
std::vector<Json> readBox(SourceFiles& files, const Quantity& quantity, const Box& box);

ValuesReply readValues(const Layout& layout, const ValuesRequest& request);

} // namespace shardscope
