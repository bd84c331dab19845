#pragma once

#include "engine/support/file.h"

#include <vector>

namespace shardscope {

/// The `torch` folder of a PyTorch on this machine that the worker can use. Refuses with what it saw, and how to get
/// one.
fs::path findLibTorch();

/// Where the worker's libraries are: that PyTorch's own, and the CUDA runtime and NCCL that it loads.
std::vector<std::string> libraryFoldersOf(const fs::path& torch);

} // namespace shardscope
