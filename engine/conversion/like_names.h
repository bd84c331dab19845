#pragma once

#include "engine/layout/layout.h"

namespace shardscope {

/// Gives the source's tensors the names, ties and kinds that they have in the example. The two may differ by wrappers,
/// and as a model's folder does from the model in memory. Refuses an example of another model.
void takeNamesOf(const Layout& example, Layout& source);

} // namespace shardscope
