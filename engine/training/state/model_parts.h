#pragma once

// A model as the engine sees it. Only block.h needs libtorch's slow module headers.

#include "engine/shapes/region.h"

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
    /// Each outermost block has the prefix of its parameters' names, and its link. A model that tells the engine of its
    /// calls by itself gives no link.
    std::vector<std::pair<std::string, BlockLink*>> blocks;
    /// These name each optimizer group's parameters in its order. Without them, the config's patterns form the groups.
    std::vector<std::vector<std::string>> groups;
    /// Without this, floating-point buffers take the config's precision.
    bool keepsBufferTypes = false;
};

ModelParts partsOf(torch::nn::Module& model);

// The engine needs only these things of autograd.

/// Calls `take` with the parameter's gradient as soon as a backward pass has finished it, and frees it. An empty
/// function ends that.
void takeGradients(const at::Tensor& parameter, std::function<void(const at::Tensor&)> take);
/// Returns `forward(input)`. Autograd records only that `backward` turns the result's gradient into the input's.
at::Tensor withGradient(const at::Tensor& input, const TensorFunction& forward, TensorFunction backward);
/// These give the number of the next node that this thread will make, and of the node that the backward pass is in.
Index nextNode();
Index runningNode();
/// Has the backward pass from `root` call `begin` with the position of each range of nodes as it enters that. The
/// ranges are in order, and do not overlap.
void beforeRanges(const at::Tensor& root, const std::vector<Range>& ranges,
                  const std::function<void(std::size_t)>& begin);

} // namespace shardscope::training
