#include "engine/training/block_calls.h"

#include <c10/util/ScopeExit.h>

namespace shardscope::training {

void BlockCalls::enter(std::size_t block) {
    if (m_depth++ > 0)
        return m_gatherer.hold(block);
    if (m_inBackward)
        return std::exchange(m_recomputing, runningNode()) == runningNode() ? m_gatherer.add(block)
                                                                            : m_gatherer.enter(block, -1);
    m_nodes.push_back({nextNode(), nextNode()});
    m_blocks.push_back(block);
    m_gatherer.enter(block, 1);
}

void BlockCalls::leave() {
    // A call that never entered is left all the same.
    if (m_depth == 0 || --m_depth > 0 || m_inBackward)
        return;
    m_nodes.back().end = nextNode();
    if (m_nodes.back().empty()) {
        m_nodes.pop_back();
        m_blocks.pop_back();
    }
}

void BlockCalls::backward(const at::Tensor& loss, bool retainGraph) {
    if (!m_nodes.empty())
        beforeRanges(loss, m_nodes, [this](std::size_t call) {
            if (m_inBackward)
                m_gatherer.enter(m_blocks[call], -1);
        });
    m_inBackward = true;
    m_recomputing = -1;
    const auto ended = c10::make_scope_exit([this] { m_inBackward = false; });
    loss.backward({}, retainGraph);
    m_gatherer.releaseBlocks();
}

void BlockCalls::forget() {
    m_nodes.clear();
    m_blocks.clear();
    m_depth = 0;
}

} // namespace shardscope::training
