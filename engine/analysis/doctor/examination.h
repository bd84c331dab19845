#pragma once

// The doctor gathers evidence in one pass over a checkpoint, and the rules in doctor.h judge it.

#include "engine/layout/layout.h"
#include "engine/support/task.h"
#include "kernels/statistics.h"

namespace shardscope {

struct Symptom {
    Index count = 0;
    /// The range runs from the first such element to the last.
    Range range;
    /// These describe the worst element: how bad it is, where it lies, and the two values behind it.
    double size = -1;
    Index at = 0;
    float first = 0;
    float second = 0;

    /// Elements must come in ascending order.
    void add(Index element, double severity, float firstValue, float secondValue);
    void append(const Symptom& later);
};

/// The bounds on |exp_avg| / sqrt(exp_avg_sq).
struct UpdateLimit {
    /// Adam's recurrences can reach this, whatever the gradients. It is 0 if the optimizer may not follow them.
    double reachable = 0;
    float alarm = 0;
};

/// What is known of one tensor, or of one more replica of the roles whose replicas may differ.
struct Evidence {
    const Tensor* tensor = nullptr;
    std::size_t replica = 0;
    UpdateLimit limit;
    std::string readError;
    /// Each of the tensor's contents has a tally, which is empty if it was not read.
    std::vector<kernels::Tally> tallies;
    kernels::Tally update;
    /// Only experts have this CRC of their most exact weights.
    std::uint32_t crc = 0;

    Symptom negativeVariance;
    Symptom explodingUpdate;
    /// A stale weight is not its master rounded. The count is of those that are not even a neighbour of that.
    Symptom staleWeights;
    Index farFromMaster = 0;
    /// An idle row has zero variance throughout. The range is the first run of such rows.
    Index idleRows = 0;
    Range firstIdleRows;

    /// Movement is measured from the same tensor of the earlier checkpoint.
    std::optional<kernels::Movement> weightMovement;
    std::optional<kernels::Movement> expAvgMovement;
    std::optional<kernels::Movement> expAvgSqMovement;

    /// Returns null if the tensor lacks the role, or it was not read.
    const kernels::Tally* tallyOf(const Content* content) const;
    const kernels::Tally* tallyOf(std::string_view role) const { return tallyOf(tensor->find(role)); }
};

struct Examination {
    std::vector<Evidence> tensors;
    /// These ranks hold variance, and all of it is zero.
    std::vector<int> ranksWithoutVariance;
};

/// `earlier` is the checkpoint before this one in a series, or null. The layout must outlive the result.
Examination examine(const Layout& layout, const Layout* earlier, Task& task);

/// Returns "h.1.mlp.experts.3" for a tensor of that expert, and nothing for a dense tensor.
std::string_view expertOf(std::string_view tensorName);

} // namespace shardscope
