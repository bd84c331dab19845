#include "engine/training/state/cuda_backend.h"

// The build gives the reason. The linter sees this file in a build with CUDA too.
#ifndef SHARDSCOPE_NO_CUDA
#define SHARDSCOPE_NO_CUDA "it was switched off"
#endif

namespace shardscope::training::cuda {
namespace {

constexpr auto reason = "shardscope-worker was built without CUDA, because " SHARDSCOPE_NO_CUDA;

} // namespace

DeviceReport report() {
    return {.problem = reason};
}

at::Device select(int) {
    refuse(reason);
}

std::shared_ptr<Transport> connect(std::shared_ptr<Transport>, at::Device, const RunConfig&) {
    refuse(reason);
}

std::string nameOf(at::Device) {
    refuse(reason);
}

void run(at::Device, const kernels::Pass&) {
    refuse(reason);
}

Index takePeakBytes(at::Device) {
    refuse(reason);
}

} // namespace shardscope::training::cuda
