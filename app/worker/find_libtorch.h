#pragma once

#include "engine/support/file.h"

#include <vector>

namespace shardscope {

/// Returns the `torch` folder of a usable PyTorch on this machine. Otherwise it refuses, and says what it found and how
/// to get one.
fs::path findLibTorch();

/// Lists the folders of that PyTorch's libraries, and of the CUDA runtime and NCCL that it loads.
std::vector<std::string> libraryFoldersOf(const fs::path& torch);

} // namespace shardscope
