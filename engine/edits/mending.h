#pragma once

// These operations replace values that training cannot go on from. All others keep every bit.

#include "engine/edits/operand.h"

#include <cmath>

namespace shardscope {

/// Each element comes from the first operand in which it is finite. If it is finite in none, it stays as it is.
Operand firstFinite(std::vector<Operand> operands);

/// Each element is the median of the stored replicas' finite values, so that a majority outvotes a stray.
Operand medianOfReplicas(const Operand& operand);

/// Adam's two moments of one tensor.
struct Moments {
    Operand momentum;
    Operand variance;
};

/// A pair of moments is sound if both are finite, the variance is not negative, and the update stays within `most`
/// times the learning rate.
struct UpdateBound {
    double most = HUGE_VAL;
    double eps = 0;
};

/// Takes the spare's pair wherever the own one is not sound. A sound variance outlives a momentum that is not finite.
Moments withSoundMoments(const Moments& own, const Moments& spare, UpdateBound bound);

/// What the variances of a model's other tensors say about the size of its gradients. It reads them when first asked.
class VarianceScale;
std::shared_ptr<const VarianceScale> varianceScaleOf(std::vector<Operand> others);

/// Gives `margin` times the largest variance of the tensor, as far as the scale makes that plausible, in every element.
Operand safeVariance(const Operand& own, std::shared_ptr<const VarianceScale> scale, double margin, Shape shape);

} // namespace shardscope
