#pragma once

// The way back from the names in a model's folder to those of the checkpoint that it was exported from.

#include "engine/layout/layout.h"

namespace shardscope::consolidated {

/// The exported weights, renamed and with their experts stacked as in `source`. Empty if that changes nothing.
std::optional<Layout> withNamesOf(const Layout& source, const Layout& exported);

} // namespace shardscope::consolidated
