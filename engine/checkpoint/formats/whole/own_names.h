#pragma once

// The way back from the names in a model's folder to those of the checkpoint that it was exported from.

#include "engine/checkpoint/layout.h"

namespace shardscope::whole {

/// The exported weights, renamed and with their experts stacked as in `source`. Empty if that changes nothing.
std::optional<Layout> withNamesOf(const Layout& source, const Layout& exported);

} // namespace shardscope::whole
