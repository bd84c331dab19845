#pragma once

#include <string>
#include <string_view>

namespace shardscope {

/// What the worker was built against.
struct WorkerBuild {
    std::string_view libtorch;
    /// The CUDA version of that libtorch. Empty in a build for CPUs, which takes any.
    std::string_view libtorchCuda;
    std::string_view mpi;
    /// The versions of nvcc and NCCL, or why there are none.
    std::string_view cuda;
};

/// The build writes its definition.
extern const WorkerBuild workerBuild;

/// What `shardscope-worker --version` prints. `libtorchPlace` says where libtorch is, or that it is missing.
std::string describeWorker(std::string_view libtorchPlace);

inline constexpr std::string_view workerUsage =
    "Usage: shardscope-worker RUN_FOLDER | --devices | --libtorch | --version\n"
    "One rank of a run. `shardscope train` starts these through mpirun.\n";

} // namespace shardscope
