#pragma once

// DeepSpeed's universal checkpoint has model files, and a folder of full fp32 tensors for each parameter.

#include "engine/formats/common/format.h"

namespace shardscope::universal {

inline constexpr std::string_view optimizerFile = "zero/optimizer_state.pt";

bool recognises(const Listing& listing);
/// Returns the tag folder for a path inside its `zero` folder, and otherwise the path itself.
Location enclosing(const Location& path);
void read(LayoutBuilder& builder);
void write(TargetBuilder& builder);

} // namespace shardscope::universal
