#include "engine/training/optimizers/compressing_optimizer.h"
#include "engine/training/state/saved_state.h"

#include <cmath>

namespace shardscope::training {
namespace {

// DeepSpeed saves this state under the same keys.
constexpr auto freshVarianceKey = "exp_avg_sq_fresh";
constexpr auto trustKey = "lamb_coeff_freeze";
constexpr auto factorKey = "last_factor";
constexpr auto scalingKey = "scaling_coeff";

class OneBitLamb final : public CompressingOptimizer {
public:
    explicit OneBitLamb(ModelState& state)
        : CompressingOptimizer(state, CompressedMean::Scheme::Joined),
          m_trust(state.groups.front().master.new_zeros({std::ssize(m_compressed)})), m_factors(m_trust.add(1)) {
        for (const Parameter* parameter : m_compressed)
            m_freshVariances.push_back(m_trust.new_zeros({parameter->size}));
    }

    bool wantsSum(const FlatGroup&) const override { return !frozen(); }

    ExtraState extraState() const override {
        ExtraState extra = CompressingOptimizer::extraState();
        const at::Tensor trust = m_trust.cpu();
        const at::Tensor factors = m_factors.cpu();
        for (std::size_t at = 0; at < m_compressed.size(); ++at) {
            const std::size_t index = m_compressed[at]->index;
            extra.shared[index] = {{freshVarianceKey, m_freshVariances[at]}};
            extra.scalars[index] = Json::Object{{trustKey, double{trust.data_ptr<float>()[at]}},
                                                {factorKey, double{factors.data_ptr<float>()[at]}}};
            if (frozen())
                extra.scalars[index].set(scalingKey, m_scalings[at]);
        }
        return extra;
    }

    OptimizerReport restore(const SavedState& saved) override {
        Optimizer::restore(saved);
        const bool freezes = m_counter >= firstFrozenCounter();
        const OptimizerReport report{.freeze = freezes ? std::optional(freeze()) : std::nullopt};
        for (std::size_t at = 0; at < m_compressed.size(); ++at) {
            const Parameter& parameter = *m_compressed[at];
            const std::optional<double> trust = saved.scalar(parameter, trustKey);
            if (freezes && !trust)
                refuse("the checkpoint has no {} for {}, so 1-bit LAMB cannot go on compressing; raise freeze_step "
                       "above {} to warm it up first",
                       trustKey, parameter.name, m_counter);
            m_trust[static_cast<Index>(at)].fill_(trust.value_or(0));
            if (const auto scaling = saved.scalar(parameter, scalingKey); scaling && freezes) {
                m_scalings[at] = *scaling;
                m_factors[static_cast<Index>(at)].fill_(saved.scalar(parameter, factorKey).value_or(1));
                saved.readOwned(parameter, freshVarianceKey, m_freshVariances[at]);
            }
        }
        if (freezes)
            m_mean.restore(saved);
        return report;
    }

    Index momentBytes() const override { return bytesIn(m_freshVariances); }

private:
    bool frozen() const { return !m_scalings.empty(); }

    /// All tensors share one scale, so each momentum is first brought to their mean magnitude.
    FreezeEvent freeze() {
        double mean = 0;
        for (std::size_t at = 0; at < m_compressed.size(); ++at) {
            const Parameter& parameter = *m_compressed[at];
            m_freshVariances[at].copy_(parameter.in(parameter.group->expAvgSq));
            const auto norm = parameter.in(parameter.group->expAvg).norm().item<double>();
            m_scalings.push_back(norm == 0 ? 0 : norm / std::sqrt(static_cast<double>(parameter.size)));
            mean += m_scalings.back() / static_cast<double>(m_compressed.size());
        }
        for (double& scaling : m_scalings)
            scaling = scaling == 0 ? 1 : mean / scaling;
        return findMasks();
    }

    OptimizerReport update(const StepInputs& inputs) override {
        if (!frozen()) {
            Index first = 0;
            for (const FlatGroup& group : m_state.groups) {
                const at::Tensor ratios = lambMoments(group, group.gradientShard, inputs.summedScale);
                const at::Tensor trust = m_trust.narrow(0, first, ratios.numel());
                trust.copy_(trust.where(ratios.eq(1), ratios.lerp(trust, m_config.coeffBeta)));
                lambUpdate(group, inputs.learningRates[group.source], ratios);
                first += ratios.numel();
            }
            return {.variance = measureVariance(inputs),
                    .freeze = m_counter >= firstFrozenCounter() ? std::optional(freeze()) : std::nullopt};
        }
        m_mean.begin(inputs.diagnose);
        for (std::size_t at = 0; at < m_compressed.size(); ++at) {
            const Parameter& parameter = *m_compressed[at];
            m_mean.add(parameter, parameter.in(parameter.group->expAvg),
                       settingsOf(*parameter.group).beta1 * m_scalings[at], gradientOf(parameter),
                       (1 - settingsOf(*parameter.group).beta1) * inputs.localScale * m_scalings[at]);
        }
        m_mean.exchange();
        for (std::size_t at = 0; at < m_compressed.size(); ++at)
            if (m_compressed[at]->size > 0)
                apply(at, inputs.learningRates[m_compressed[at]->group->source]);
        return {.compressed = true, .compression = m_mean.end(m_masks)};
    }

    void apply(std::size_t at, double rate) {
        const Parameter& parameter = *m_compressed[at];
        const FlatGroup& group = *parameter.group;
        const at::Tensor momentum = parameter.in(group.expAvg);
        // The gradient that the compressed momentum implies keeps a fresh variance going.
        const at::Tensor implied = momentum.mul(-settingsOf(group).beta1);
        m_mean.read(parameter, {0, parameter.size}, m_masks[parameter.index], momentum);
        implied.add_(momentum.div_(m_scalings[at])).div_(1 - settingsOf(group).beta1);
        m_freshVariances[at].mul_(settingsOf(group).beta2).addcmul_(implied, implied, 1 - settingsOf(group).beta2);

        const at::Tensor denominator = parameter.in(group.expAvgSq).sqrt().add_(settingsOf(group).epsilon);
        const at::Tensor factor = denominator.div(m_freshVariances[at].sqrt().add_(settingsOf(group).epsilon)).max();
        if (const double decay = settingsOf(group).weightDecay; decay > 0) {
            const at::Tensor update = momentum.div(denominator);
            const at::Tensor share =
                update.norm().div_(update.add(parameter.in(group.master), decay).norm()).nan_to_num_(1).clamp_max_(1);
            factor.mul_(share).add_(share.neg().add_(1));
        }
        const at::Tensor last = m_factors[static_cast<Index>(at)];
        factor.clamp_(m_config.factorMin, m_config.factorMax);
        last.copy_(factor.clamp_(last.mul(1 - m_config.factorThreshold), last.mul(1 + m_config.factorThreshold)));
        factor.mul_(m_trust[static_cast<Index>(at)]);
        run(kernels::Update{parameter.size, group.stateAt(parameter.shardOffset), ratesOf(group),
                            static_cast<float>(rate), factor.data_ptr<float>()});
    }

    // Both have one entry for each of m_compressed.
    at::Tensor m_trust;
    at::Tensor m_factors;
    std::vector<at::Tensor> m_freshVariances;
    /// There are no scalings until the freeze.
    std::vector<double> m_scalings;
};

} // namespace

std::unique_ptr<Optimizer> makeOneBitLamb(ModelState& state) {
    return std::make_unique<OneBitLamb>(state);
}

} // namespace shardscope::training
