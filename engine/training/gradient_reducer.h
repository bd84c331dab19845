#pragma once

#include "engine/training/state/model_state.h"

namespace shardscope::training {

/// Takes each gradient from autograd as it is finished, and sums buckets of them over the ranks while the backward
/// pass goes on. Buckets leave in one fixed order, whichever gradients a rank happens to compute.
class GradientReducer {
public:
    explicit GradientReducer(ModelState& state);
    ~GradientReducer();
    GradientReducer(const GradientReducer&) = delete;
    GradientReducer& operator=(const GradientReducer&) = delete;

    /// Precedes a backward pass. The `first` of a step replaces the gradients, and later ones add to them. Stages 0 and
    /// 1 sum over the ranks only the groups that `reduces` picks; later stages cannot keep a local gradient.
    void begin(bool first, const std::function<bool(const FlatGroup&)>& reduces);
    /// Follows the backward pass. Parameters that it did not reach have a gradient of zero.
    void finish();
    Index peakBucketBytes() const { return m_peakBytes; }

private:
    /// Consecutive members of one group.
    struct Bucket {
        const FlatGroup* group = nullptr;
        std::vector<Parameter*> members;
        /// The range lies in the group or, at stage 3, in every shard.
        Range range;
        bool reduces = false;
        std::size_t missing = 0;
        at::Tensor buffer;
        Pending pending;
    };

    void formBuckets(const FlatGroup& group, Index limit);
    void take(const Parameter& parameter, const at::Tensor& gradient);
    at::Tensor slotOf(Bucket& bucket, const Parameter& parameter);
    void send(Bucket& bucket);
    void receiveUpTo(std::size_t end);

    ModelState& m_state;
    const int m_stage;
    std::vector<Bucket> m_buckets;
    // This is indexed by parameter.
    std::vector<std::size_t> m_bucketOf;
    std::vector<bool> m_arrived;
    bool m_first = true;
    bool m_active = false;
    std::size_t m_sent = 0;
    std::size_t m_received = 0;
    Index m_bytes = 0;
    Index m_peakBytes = 0;
};

} // namespace shardscope::training
