#pragma once

// A model as the engine sees it. Only block.h needs libtorch's slow module headers.

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace torch::nn {
class Module;
}

namespace shardscope::training {

using TensorFunction = std::function<at::Tensor(const at::Tensor&)>;

/// The engine's side of a Block.
struct BlockLink {
    std::function<at::Tensor(const TensorFunction& forward, const at::Tensor& input)> call;
    /// The loss of this forward pass is multiplied by this before the backward pass.
    double lossFactor = 1;
    /// The pass repeats an earlier one, for activation checkpointing.
    bool recomputing = false;
};

struct NamedTensor {
    std::string name;
    at::Tensor tensor;
};

struct ModelParts {
    /// The parameters are in the model's order. A tied one appears under each of its names.
    std::vector<NamedTensor> parameters;
    std::vector<NamedTensor> buffers;
    /// Each outermost block has the prefix of its parameters' names, and its link.
    std::vector<std::pair<std::string, BlockLink*>> blocks;
};

ModelParts partsOf(torch::nn::Module& model);

// The engine needs only these two things of autograd.

/// Calls `take` with the parameter's gradient as soon as a backward pass has finished it, and frees it. An empty
/// function ends that.
void takeGradients(const at::Tensor& parameter, std::function<void(const at::Tensor&)> take);
/// Returns `forward(input)`. Autograd records only that `backward` turns the result's gradient into the input's.
at::Tensor withGradient(const at::Tensor& input, const TensorFunction& forward, TensorFunction backward);

} // namespace shardscope::training
