#pragma once

#include "engine/layout/layout.h"
#include "engine/messages/planned_run.h"

namespace shardscope {

/// The checkpoint that a run would save, by the writer that would save it. Its files do not exist, so it can be drawn
/// but not read.
Layout plannedLayout(std::string_view plannedRunPath);

} // namespace shardscope
