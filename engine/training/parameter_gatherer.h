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
    /// Gathers a block beside those that are gathered.
    void add(std::size_t block);
    /// Keeps a block gathered until releaseAll(), because its parameters are used outside its own calls.
    void hold(std::size_t block);
    void holdAll();
    void releaseBlocks();
    /// Call this before the shards change.
    void releaseAll();
    Index peakBytes() const { return m_peakBytes; }
    /// Returns a small number that depends on which blocks were fetched since the last call, and in which order.
    Index takeTrace() { return std::exchange(m_trace, 0); }

private:
    struct Unit {
        std::vector<Parameter*> members;
        /// Each member's storage is viewed as one row per rank.
        std::vector<at::Tensor> rows;
        Index columns = 0;
        /// This holds the members' rows side by side while they travel.
        at::Tensor transit;
        Pending pending;
        bool gathered = false;
        bool held = false;
    };

    void join(Unit& unit, Parameter& parameter);
    void fetch(Unit& unit, bool ahead);
    void complete(Unit& unit);
    void release(Unit& unit);
    void count(Index bytes);

    ModelState& m_state;
    std::vector<Unit> m_resident;
    std::vector<Unit> m_blocks;
    Purpose m_purpose = Purpose::Training;
    Index m_trace = 0;
    Index m_bytes = 0;
    Index m_peakBytes = 0;
};

} // namespace shardscope::training
