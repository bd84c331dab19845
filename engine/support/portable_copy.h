#pragma once

// A portable copy is a folder that runs on any Linux of the same processor type. It holds a script, `shardscope`, and
// in `lib/` the program, its libraries, the C library and that library's loader.

#include "engine/support/file.h"

namespace shardscope {

inline constexpr std::string_view portableLoaderName = "shardscope.ld";

bool runsFromPortableCopy();
/// Copies the running program. `folder` must be empty, and is made if it is missing.
void writePortableCopy(const fs::path& folder);

} // namespace shardscope
