#include "engine/training/optimizers/optimizer.h"

#include "engine/training/optimizers/compressing_optimizer.h"
#include "engine/training/state/device.h"
#include "engine/training/state/saved_state.h"

#include <cmath>

namespace shardscope::training {
namespace {

/// Implements Adam, AdamW and LAMB.
class PlainOptimizer final : public Optimizer {
public:
    using Optimizer::Optimizer;

private:
    OptimizerReport update(const StepInputs& inputs) override {
        // The kernels upcast in registers, a group at a time. The other way is there only to be compared with.
        std::vector<at::Tensor> gradients;
        for (const FlatGroup& group : m_state.groups)
            gradients.push_back(m_state.config.moe.stepByGroup ? group.gradientShard
                                                               : group.gradientShard.to(at::kFloat));
        const auto correction = [&](double beta) {
            return m_config.biasCorrection ? 1 - std::pow(beta, m_counter) : 1;
        };
        for (std::size_t at = 0; at < gradients.size(); ++at) {
            const FlatGroup& group = m_state.groups[at];
            const double rate = inputs.learningRates[group.source];
            const double forMomentum = correction(settingsOf(group).beta1);
            const double forVariance = std::sqrt(correction(settingsOf(group).beta2));
            if (m_config.kind == OptimizerKind::Lamb) {
                lambUpdate(group, rate * forVariance / forMomentum,
                           lambMoments(group, gradients[at], inputs.summedScale));
                continue;
            }
            kernels::AdamStep adam = adamStep(group, gradients[at], inputs, m_config.kind == OptimizerKind::AdamW);
            adam.stepSize = static_cast<float>(rate / forMomentum);
            adam.varianceCorrection = static_cast<float>(forVariance);
            run(adam);
        }
        return {};
    }
};

} // namespace

OptimizerReport Optimizer::step(const StepInputs& inputs) {
    ++m_counter;
    return update(inputs);
}

OptimizerReport Optimizer::restore(const SavedState& saved) {
    m_counter = saved.optimizerStep();
    return {};
}

kernels::Rates Optimizer::ratesOf(const FlatGroup& group) const {
    const GroupSettings& given = settingsOf(group);
    return {static_cast<float>(given.beta1),   static_cast<float>(1 - given.beta1),
            static_cast<float>(given.beta2),   static_cast<float>(1 - given.beta2),
            static_cast<float>(given.epsilon), static_cast<float>(given.weightDecay)};
}

void Optimizer::run(const kernels::Pass& pass) const {
    runPass(m_state.device, pass);
}

kernels::AdamStep Optimizer::adamStep(const FlatGroup& group, const at::Tensor& gradients, const StepInputs& inputs,
                                      bool decoupled) const {
    const double rate = inputs.learningRates[group.source];
    kernels::AdamStep adam{.count = group.shardSize,
                           .gradient = numbersOf(gradients),
                           .gradientScale = static_cast<float>(inputs.summedScale),
                           .state = group.stateAt(0),
                           .rates = ratesOf(group),
                           .stepSize = static_cast<float>(rate)};
    if (decoupled)
        adam.shrink = static_cast<float>(1 - rate * std::exchange(adam.rates.weightDecay, 0));
    return adam;
}

at::Tensor Optimizer::lambMoments(const FlatGroup& group, const at::Tensor& gradients, double gradientScale) const {
    const at::Tensor squares = group.master.new_zeros({std::ssize(group.members), 2}, at::kDouble);
    auto* sums = squares.data_ptr<double>();
    for (const Parameter* member : group.members) {
        run(kernels::LambMoments{member->owned.size(), numbersOf(gradients, member->shardOffset),
                                 static_cast<float>(gradientScale), group.stateAt(member->shardOffset), ratesOf(group),
                                 sums});
        sums += 2;
    }
    if (m_state.config.zero.stage > 0)
        group.replicas.sum(squares);
    const at::Tensor ratios = squares.select(1, 0).div(squares.select(1, 1)).sqrt_();
    return ratios.clamp_(m_config.minCoeff, m_config.maxCoeff).masked_fill_(squares.eq(0).any(1), 1).to(at::kFloat);
}

void Optimizer::lambUpdate(const FlatGroup& group, double stepSize, const at::Tensor& ratios) const {
    const float* ratio = ratios.data_ptr<float>();
    for (const Parameter* member : group.members)
        run(kernels::Update{member->owned.size(), group.stateAt(member->shardOffset), ratesOf(group),
                            static_cast<float>(stepSize), ratio++});
}

std::unique_ptr<Optimizer> makeOptimizer(ModelState& state) {
    switch (state.config.optimizer.kind) {
    case OptimizerKind::OneBitAdam:
        return makeOneBitAdam(state);
    case OptimizerKind::OneBitLamb:
        return makeOneBitLamb(state);
    case OptimizerKind::ZeroOneAdam:
        return makeZeroOneAdam(state);
    default:
        return std::make_unique<PlainOptimizer>(state);
    }
}

} // namespace shardscope::training
