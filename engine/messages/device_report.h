#pragma once

#include "engine/support/arithmetic.h"
#include "engine/support/fields.h"

namespace shardscope {

struct GpuInfo {
    std::string name;
    Index memoryBytes = 0;
    SHARDSCOPE_FIELDS(name, memoryBytes)
};

/// What `shardscope-worker --devices` prints, as one line of JSON, without starting MPI.
struct DeviceReport {
    std::vector<GpuInfo> gpus;
    /// This says why there is no GPU: a build without CUDA, a CPU-only libtorch, or no driver.
    std::string problem;
    SHARDSCOPE_FIELDS(gpus, problem)
};

} // namespace shardscope
