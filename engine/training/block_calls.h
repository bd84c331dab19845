#pragma once

#include "engine/training/parameter_gatherer.h"

namespace shardscope::training {

/// Follows the calls of a model's blocks, so that each block is gathered while it runs, forwards and backwards.
/// Autograd numbers its nodes as it makes them, and runs later ones first. So a call is a range of numbers, whatever it
/// returns or keeps, and the backward pass has finished with it when it reaches an earlier range.
class BlockCalls {
public:
    explicit BlockCalls(ParameterGatherer& gatherer) : m_gatherer(gatherer) {}

    void enter(std::size_t block);
    void leave();
    /// Runs the backward pass, in which activation checkpointing may call blocks again.
    void backward(const at::Tensor& loss, bool retainGraph);
    /// Call this when no graph of the earlier passes can be used any more.
    void forget();

private:
    ParameterGatherer& m_gatherer;
    std::vector<Range> m_nodes;
    /// Each of `m_nodes` has one.
    std::vector<std::size_t> m_blocks;
    int m_depth = 0;
    bool m_inBackward = false;
    /// This node of the backward pass has called blocks, and needs them all.
    Index m_recomputing = -1;
};

} // namespace shardscope::training
