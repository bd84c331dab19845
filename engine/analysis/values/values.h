#pragma once

#include "engine/analysis/values/quantity.h"

namespace shardscope {

inline constexpr Index maxValuesPerRequest = Index{1} << 20;

/// "3, 0:8", ":, -1" or "[2:4]", as Python reads them. Axes that are left out are taken whole.
Box parseSlice(std::string_view text, const Shape& shape);

/// In row-major order, and exact whatever their type.
std::vector<Json> readBox(SourceFiles& files, const Quantity& quantity, const Box& box);

ValuesReply readValues(const Layout& layout, const ValuesRequest& request);

} // namespace shardscope
