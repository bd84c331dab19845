#pragma once

#include "engine/training/optimizers/compressed_mean.h"

namespace shardscope::training {

/// What the three 1-bit optimizers share. Their counter starts at 1, where DeepSpeed's dry run leaves it, so that
/// `freeze_step` means the same here.
class CompressingOptimizer : public Optimizer {
public:
    CompressingOptimizer(ModelState& state, CompressedMean::Scheme scheme);

    ExtraState extraState() const override;
    Index bufferBytes() const override;

protected:
    /// Updates both moments from the summed gradient, and then the weights, without bias correction.
    void warmUp(const FlatGroup& group, const StepInputs& inputs) const;
    /// Masks elements by the config and by the present variance. One bit cannot say zero, so an element without
    /// variance would move by about scale / epsilon.
    FreezeEvent findMasks();
    std::optional<VarianceEvent> measureVariance(const StepInputs& inputs) const;
    /// Returns the mask from one of the parameter's elements on, or null if none is masked.
    const std::uint8_t* maskOf(const Parameter& parameter, Index from = 0) const;
    Index firstFrozenCounter() const { return std::max<Index>(2, m_config.freezeStep); }
    static Index bytesIn(const std::vector<at::Tensor>& tensors);
    static at::Tensor gradientOf(const Parameter& parameter) { return parameter.inFull(parameter.group->gradients); }

    /// These are the parameters of the groups that freeze, group by group.
    const std::vector<const Parameter*> m_compressed;
    CompressedMean m_mean;
    /// The masks go by Parameter::index, and are undefined where nothing is masked.
    std::vector<at::Tensor> m_masks;
};

std::unique_ptr<Optimizer> makeOneBitAdam(ModelState& state);
std::unique_ptr<Optimizer> makeOneBitLamb(ModelState& state);
std::unique_ptr<Optimizer> makeZeroOneAdam(ModelState& state);

} // namespace shardscope::training
