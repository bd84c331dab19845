#pragma once

#include <string>
#include <string_view>

namespace shardscope {

struct WorkerBuild {
    std::string_view libtorch;
    /// This CUDA version is empty in a build for CPUs, which accepts any.
    std::string_view libtorchCuda;
    std::string_view mpi;
    /// These give the versions of nvcc and NCCL, or the reason why there are none.
    std::string_view cuda;
};

/// CMake generates the definition.
extern const WorkerBuild workerBuild;

/// Returns the text of `shardscope-worker --version`. `libtorchPlace` says where libtorch is, or that it is missing.
std::string describeWorker(std::string_view libtorchPlace);

inline constexpr std::string_view workerUsage =
    "Usage: shardscope-worker RUN_FOLDER | --devices | --libtorch | --version\n"
    "One rank of a run. `shardscope train` starts these through mpirun.\n";

} // namespace shardscope
