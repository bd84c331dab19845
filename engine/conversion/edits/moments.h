#pragma once

// Zero moments suit only Adam's first step. Later, bias correction no longer makes up for them, and the next update
// would be about three times the learning rate.

#include "engine/conversion/edits/editor.h"
#include "engine/edits/mending.h"

namespace shardscope::editing {

/// Gives what moments start from in elements that have none, in the middle of a run.
class FreshMoments {
public:
    /// The variances of the suspects do not count as evidence of how large the model's gradients are.
    FreshMoments(const Editor& editor, const std::vector<Tensor*>& suspects);

    Operand of(const Tensor& tensor, const Operand& own, Shape shape) const;

private:
    double marginFor(const Tensor& tensor) const;

    const Editor& m_editor;
    std::shared_ptr<const VarianceScale> m_scale;
    /// The optimizer goes on from this step, once all edits are applied.
    std::optional<Index> m_step;
};

/// Starts the moments of these tensors anew, so that their next update is no larger than a fresh optimizer's.
void resetMoments(Editor& editor, const std::vector<Tensor*>& tensors);

void setOptimizerStep(Tensor& tensor, Index step);
void setOptimizerStep(Layout& layout, Index step);

} // namespace shardscope::editing
