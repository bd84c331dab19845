#pragma once

#include "engine/formats/quantized/dequantized.h"

namespace shardscope {

/// Gives the layout with its quantized weights as the values that they stand for. The last few results are kept, as the
/// window asks for one with every tile.
std::shared_ptr<const Layout> shownLayoutOf(const std::shared_ptr<const Layout>& stored,
                                            KeptScales kept = KeptScales::OfActivations);

} // namespace shardscope
