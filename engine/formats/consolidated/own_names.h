#pragma once

// This maps the names in a model's folder back to those of the checkpoint that it was exported from.

#include "engine/layout/layout.h"

namespace shardscope::consolidated {

/// Renames the exported weights and stacks their experts as in `source`. Returns nothing if that changes nothing.
std::optional<Layout> withNamesOf(const Layout& source, const Layout& exported);

} // namespace shardscope::consolidated
