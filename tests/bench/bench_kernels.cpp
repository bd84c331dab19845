// The optimizer's kernels are C functions here, so that suite_kernels.py runs them on tensors beside PyTorch.

#include "kernels/optimizer.h"

#include <cmath>

using namespace shardscope::kernels;

extern "C" void compress(std::int64_t count, const float* momentum, float* error, std::uint8_t* message) {
    double sums[2] = {};
    runVectorized(Compensate{.count = count, .momentum = momentum, .error = error, .sums = sums});
    runVectorized(Compress{count, error, sums, count, message, sums + 1});
}

/// The step has the defaults of torch.optim.AdamW, and bf16 gradients and weights.
extern "C" void adamw(std::int64_t count, std::int64_t step, void* gradient, float* master, float* expAvg,
                      float* expAvgSq, void* weights) {
    constexpr double rate = 1e-3;
    runVectorized(AdamStep{.count = count,
                           .gradient = {gradient, FloatType::BF16},
                           .state = {master, expAvg, expAvgSq, {weights, FloatType::BF16}},
                           .rates = {0.9F, 0.1F, 0.999F, 0.001F, 1e-8F},
                           .shrink = static_cast<float>(1 - rate * 0.01),
                           .stepSize = static_cast<float>(rate / (1 - std::pow(0.9, step))),
                           .varianceCorrection = static_cast<float>(std::sqrt(1 - std::pow(0.999, step)))});
}
