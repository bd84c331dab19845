#pragma once

#include "engine/layout/layout.h"
#include "engine/messages/checkpoint.h"

namespace shardscope::deepspeed {

/// The writer takes the loading run's settings from the source. This replaces them with those of the example.
void takeSettingsOf(const Layout& example, Layout& source, ReshapeRequest& request);

} // namespace shardscope::deepspeed
