#include "engine/training/optimizers/compressing_optimizer.h"

namespace shardscope::training {
namespace {

/// At stage 1 a partition's owner is its server, and alone has its master and variance. Every rank still needs the full
/// momentum, to add its own gradient to.
class OneBitAdam final : public CompressingOptimizer {
public:
    explicit OneBitAdam(ModelState& state)
        : CompressingOptimizer(state, state.config.zero.stage == 0 ? CompressedMean::Scheme::PerTensor
                                                                   : CompressedMean::Scheme::ByOwner) {
        for (FlatGroup& group : state.groups) {
            if (!partitioned() || !freezes(group)) {
                m_momenta[&group] = group.expAvg;
                continue;
            }
            m_momenta[&group] = group.expAvg.new_zeros(group.gradients.sizes());
            group.expAvg = m_momenta[&group].narrow(0, group.replicas.rank() * group.shardSize, group.shardSize);
        }
    }

    bool wantsSum(const FlatGroup& group) const override { return !m_frozen || !freezes(group); }

    OptimizerReport restore(const SavedState& saved) override {
        Optimizer::restore(saved);
        if (m_counter < firstFrozenCounter())
            return {};
        m_mean.restore(saved);
        return {.freeze = freeze()};
    }

    Index momentBytes() const override {
        Index bytes = 0;
        for (const auto& [group, momentum] : m_momenta)
            bytes += (momentum.numel() - group->shardSize) * 4;
        return bytes;
    }

private:
    bool partitioned() const { return m_state.config.zero.stage > 0; }
    bool freezes(const FlatGroup& group) const { return !settingsOf(group).nonFreeze; }
    at::Tensor momentumOf(const Parameter& parameter) const { return parameter.inFull(m_momenta.at(parameter.group)); }

    FreezeEvent freeze() {
        m_frozen = true;
        for (const FlatGroup& group : m_state.groups)
            if (partitioned() && freezes(group))
                group.gather(m_momenta.at(&group), maxCollectiveElements);
        return findMasks();
    }

    OptimizerReport update(const StepInputs& inputs) override {
        for (const FlatGroup& group : m_state.groups)
            if (wantsSum(group))
                warmUp(group, inputs);
        if (!m_frozen)
            return {.variance = measureVariance(inputs),
                    .freeze = m_counter >= firstFrozenCounter() ? std::optional(freeze()) : std::nullopt};

        m_mean.begin(inputs.diagnose);
        for (const Parameter* parameter : m_compressed)
            m_mean.add(*parameter, momentumOf(*parameter), settingsOf(*parameter->group).beta1, gradientOf(*parameter),
                       (1 - settingsOf(*parameter->group).beta1) * inputs.localScale);
        m_mean.exchange();
        for (const Parameter* parameter : m_compressed)
            apply(*parameter, static_cast<float>(inputs.learningRates[parameter->group->source]));
        return {.compressed = true, .compression = m_mean.end(m_masks)};
    }

    void apply(const Parameter& parameter, float rate) const {
        const FlatGroup& group = *parameter.group;
        auto chunks = m_mean.chunksOf(parameter);
        if (chunks.empty())
            chunks.emplace_back(Range{0, parameter.size}, nullptr);
        for (const auto& [range, message] : chunks) {
            const bool owned = !intersect(range, parameter.owned).empty();
            if (!owned || message == nullptr)
                m_mean.read(parameter, range, m_masks[parameter.index],
                            momentumOf(parameter).narrow(0, range.begin, range.size()));
            if (owned)
                run(kernels::Update{range.size(),
                                    group.stateAt(parameter.shardOffset + range.begin - parameter.owned.begin),
                                    ratesOf(group), rate, nullptr, message, maskOf(parameter, range.begin)});
        }
    }

    std::map<const FlatGroup*, at::Tensor> m_momenta;
    bool m_frozen = false;
};

} // namespace

std::unique_ptr<Optimizer> makeOneBitAdam(ModelState& state) {
    return std::make_unique<OneBitAdam>(state);
}

} // namespace shardscope::training
