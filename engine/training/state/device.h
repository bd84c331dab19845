#pragma once

// These functions hide what differs between the CPU and a GPU.

#include "engine/messages/run_config.h"
#include "kernels/optimizer.h"

#include <ATen/core/Tensor.h>

namespace shardscope::training {

at::ScalarType scalarTypeOf(Precision precision);
/// Returns a text such as "cpu" or "cuda:1 (NVIDIA H100)".
std::string describe(at::Device device);

/// Points into a contiguous floating-point tensor, from one of its elements on.
kernels::Numbers numbersOf(const at::Tensor& tensor, Index from = 0);
void runPass(at::Device device, const kernels::Pass& pass);

/// Copies a host tensor without making the host wait for a GPU's earlier work.
at::Tensor copyTo(at::Device device, const at::Tensor& host);
/// Marks the work that this thread has queued on the device so far. The result runs its argument after that work,
/// from any thread, on a stream that does not hold up later work.
std::function<void(const std::function<void()>&)> besideComputing(at::Device device);
/// Has libtorch keep to GPU kernels that give the same bits every time, and refuse an operator that has none. Unless it
/// `insists`, such an operator only causes a warning.
void requireRepeatableKernels(at::Device device, bool insists = true);

/// Puts a counter into libtorch's CPU allocator, for takePeakBytes().
void countHostTensors();
/// Returns the most tensor bytes that were live on the device since the last call.
Index takePeakBytes(at::Device device);

/// Seeds libtorch's default generator, which dropout draws from.
void seedRandom(at::Device device, std::uint64_t seed);
at::Tensor randomState(at::Device device);
void setRandomState(at::Device device, const at::Tensor& state);

} // namespace shardscope::training
