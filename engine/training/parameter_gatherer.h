#pragma once

#include "engine/training/state/model_state.h"

namespace shardscope::training {

/// Gathers ZeRO-3's full parameters just in time. It frees the memory under a parameter rather than the tensor, which
/// the backward graph refers to. At other stages it does nothing.
class ParameterGatherer {
public:
    ParameterGatherer(ModelState& state, const ModelParts& model);

    /// Gathers the parameters that stay full throughout a step: small ones, shared ones, and those of no block.
    void gatherResident(Purpose purpose);
    /// Gathers a block, releases the others, and starts on the one that is `direction` blocks further.
    void enter(std::size_t block, int direction);
    void releaseBlocks();
    /// Call this before the shards change.
    void releaseAll();
    Index peakBytes() const { return m_peakBytes; }

private:
    struct Unit {
        std::vector<const Parameter*> members;
        /// Each member's storage is viewed as one row per rank.
        std::vector<at::Tensor> rows;
        Index columns = 0;
        /// This holds the members' rows side by side while they travel.
        at::Tensor transit;
        Pending pending;
        bool gathered = false;
    };

    void add(Unit& unit, const Parameter& parameter);
    void fetch(Unit& unit, bool ahead);
    void complete(Unit& unit);
    void release(Unit& unit);
    void count(Index bytes);

    ModelState& m_state;
    std::vector<Unit> m_resident;
    std::vector<Unit> m_blocks;
    Purpose m_purpose = Purpose::Training;
    Index m_bytes = 0;
    Index m_peakBytes = 0;
};

} // namespace shardscope::training
