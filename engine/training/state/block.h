#pragma once

#include "engine/training/state/model_parts.h"

#include <torch/nn/module.h>

namespace shardscope::training {

/// A layer around which ZeRO-3 gathers and releases parameters, and which activation checkpointing recomputes.
/// C++ modules have no forward hooks, so the model calls it as `(*block)(x)`, and uses its parameters nowhere else.
class Block : public torch::nn::Module {
public:
    at::Tensor operator()(const at::Tensor& input);

protected:
    virtual at::Tensor forward(const at::Tensor& input) = 0;
    const BlockLink& link() const { return m_link; }

private:
    friend ModelParts partsOf(torch::nn::Module& model);
    BlockLink m_link;
};

} // namespace shardscope::training
