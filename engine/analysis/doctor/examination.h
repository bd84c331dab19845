#pragma once

// The doctor's one pass over a checkpoint. It gathers evidence, and diagnosis.h judges it.

#include "engine/layout/layout.h"
#include "engine/support/task.h"
#include "kernels/statistics.h"

namespace shardscope {

/// The elements that show one symptom.
struct Symptom {
    Index count = 0;
    /// From the first of them to the last.
    Range range;
    /// The worst of them: how bad it is, where it lies, and the two values that it comes from.
    double size = -1;
    Index at = 0;
    float first = 0;
    float second = 0;

    /// Elements come in ascending order.
    void add(Index element, double severity, float firstValue, float secondValue);
    void append(const Symptom& later);
};

/// How large |exp_avg| / sqrt(exp_avg_sq) may be.
struct UpdateLimit {
    /// What Adam's own recurrences can reach, whatever the gradients; 0 if the optimizer is not known to follow them.
    double reachable = 0;
    float alarm = 0;
};

/// What is known of one tensor, or of one more replica of the roles whose replicas may differ.
struct Evidence {
    const Tensor* tensor = nullptr;
    std::size_t replica = 0;
    UpdateLimit limit;
    /// Why the tensor could not be read; otherwise empty.
    std::string loss;
    /// One for each of the tensor's contents; empty for those that were not read.
    std::vector<kernels::Tally> tallies;
    kernels::Tally update;
    /// Of the most exact weights, for experts only.
    std::uint32_t crc = 0;

    Symptom negativeVariance;
    Symptom explodingUpdate;
    /// Weights that are not their masters rounded, and how many of them are not even a neighbour of that.
    Symptom staleWeights;
    Index farFromMaster = 0;
    /// Rows whose variance is zero throughout: how many, and the first run of them, in rows.
    Index idleRows = 0;
    Range firstIdleRows;

    /// From the same tensor of the earlier checkpoint.
    std::optional<kernels::Movement> weightMovement;
    std::optional<kernels::Movement> expAvgMovement;
    std::optional<kernels::Movement> expAvgSqMovement;

    /// Null if the tensor lacks the role, or it was not read.
    const kernels::Tally* tallyOf(const Content* content) const;
    const kernels::Tally* tallyOf(std::string_view role) const { return tallyOf(tensor->find(role)); }
};

struct Examination {
    std::vector<Evidence> tensors;
    /// The ranks that hold variance, all of which is zero.
    std::vector<int> ranksWithoutVariance;
};

/// `earlier` is the checkpoint before this one in a series, or null. The layout must outlive the result.
Examination examine(const Layout& layout, const Layout* earlier, Task& task);

/// "h.1.mlp.experts.3" for a tensor of that expert; otherwise empty.
std::string_view expertOf(std::string_view tensorName);

} // namespace shardscope
