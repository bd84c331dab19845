#pragma once

// GPT-NeoX copies its config files into each checkpoint, and saves only a few of their settings as args.

#include "engine/layout/layout.h"

namespace shardscope::deepspeed {

/// Joins the files in the tag's folder `configs`. The object is empty if there are none.
Json neoxSettingsIn(const Location& tagFolder);

/// Adds the settings that decide how tensor parallelism has cut the model to the args of a checkpoint of GPT-NeoX.
void completeNeoxArgs(Layout& layout);

} // namespace shardscope::deepspeed
