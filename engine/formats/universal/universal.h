#pragma once

// DeepSpeed's universal checkpoint: its model files, and a folder of whole fp32 tensors for each parameter.

#include "engine/formats/common/format.h"

namespace shardscope::universal {

inline constexpr std::string_view optimizerFile = "zero/optimizer_state.pt";

bool recognises(const Listing& listing);
/// The tag folder, for a path inside its `zero` folder; otherwise the path itself.
Location enclosing(const Location& path);
void read(LayoutBuilder& builder);
void write(TargetBuilder& builder);

} // namespace shardscope::universal
