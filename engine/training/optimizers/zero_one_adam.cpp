#include "engine/training/optimizers/compressing_optimizer.h"
#include "engine/training/state/saved_state.h"

namespace shardscope::training {
namespace {

enum class Action : std::uint8_t { UpdateVariance, CompressGradient, StepLocally, Synchronize };

/// What each step does follows from its number alone, so a resumed run replays the schedule.
class Timetable {
public:
    explicit Timetable(const OptimizerConfig& config) : m_config(config) {}

    /// Tells whether the variance is frozen when the step begins.
    bool frozenAt(Index step) const { return step - 1 > std::max<Index>(1, m_config.varFreezeStep); }

    Action actionAt(Index step) const {
        if (frozenAt(step))
            return step % m_localInterval == 0 ? Action::Synchronize : Action::StepLocally;
        return step % m_varianceInterval == 0 ? Action::UpdateVariance : Action::CompressGradient;
    }

    void pass(Index step) {
        if (frozenAt(step) && ++m_localSteps % m_config.localStepScaler == 0)
            m_localInterval = std::min(m_config.localStepClipper, 2 * m_localInterval);
        if (actionAt(step) == Action::UpdateVariance && ++m_varianceSteps % m_config.varUpdateScaler == 0)
            m_varianceInterval *= 2;
    }

private:
    const OptimizerConfig& m_config;
    Index m_varianceInterval = 1;
    Index m_varianceSteps = 0;
    Index m_localInterval = 1;
    Index m_localSteps = 0;
};

class ZeroOneAdam final : public CompressingOptimizer {
public:
    explicit ZeroOneAdam(ModelState& state)
        : CompressingOptimizer(state, CompressedMean::Scheme::PerTensor), m_timetable(m_config),
          m_rateSums(state.settings.size()) {
        for (const Parameter& parameter : state.parameters)
            m_drifts.push_back(parameter.group->master.new_zeros({parameter.size}));
    }

    bool wantsSum(const FlatGroup&) const override {
        return m_timetable.actionAt(m_counter + 1) == Action::UpdateVariance;
    }

    ExtraState extraState() const override {
        ExtraState extra = CompressingOptimizer::extraState();
        if (m_timetable.frozenAt(m_counter)) {
            const std::vector<NamedTensor> tensors = localTensors();
            extra.local.insert(extra.local.end(), tensors.begin(), tensors.end());
            extra.values.set("lrs", toJson(m_rateSums));
        }
        return extra;
    }

    OptimizerReport restore(const SavedState& saved) override {
        Optimizer::restore(saved);
        m_counter = std::max<Index>(1, m_counter);
        for (Index step = 2; step <= m_counter; ++step)
            m_timetable.pass(step);
        m_mean.restore(saved);
        if (const Json* sums = saved.values().find("lrs"); sums != nullptr && saved.hasSideFiles()) {
            // The weights less the drift are the same on every rank, so the means of the three fit together too.
            for (const auto& [name, tensor] : localTensors())
                saved.readLocal(name, tensor);
            m_rateSums = fromJson<std::vector<double>>(*sums);
            m_rateSums.resize(m_state.settings.size(), m_rateSums.at(0));
        }
        const FreezeEvent masks = findMasks();
        return {.freeze = m_timetable.frozenAt(m_counter + 1) ? std::optional(masks) : std::nullopt};
    }

    Index momentBytes() const override { return bytesIn(m_drifts); }

private:
    /// Lists what differs between ranks from one synchronisation to the next.
    std::vector<NamedTensor> localTensors() const {
        std::vector<NamedTensor> tensors;
        for (const Parameter& parameter : m_state.parameters)
            tensors.insert(tensors.end(), {{"local_master." + parameter.name, parameter.in(parameter.group->master)},
                                           {"local_exp_avg." + parameter.name, parameter.in(parameter.group->expAvg)},
                                           {"momentum_accumulator." + parameter.name, m_drifts[parameter.index]}});
        return tensors;
    }

    OptimizerReport update(const StepInputs& inputs) override {
        const Action action = m_timetable.actionAt(m_counter);
        m_timetable.pass(m_counter);
        OptimizerReport report{.compressed = action != Action::UpdateVariance};
        m_diagnosisDue = m_diagnosisDue || inputs.diagnose;
        if (action == Action::UpdateVariance) {
            for (const FlatGroup& group : m_state.groups)
                warmUp(group, inputs);
            m_masksAreStale = true;
        } else if (action == Action::CompressGradient) {
            report.compression = stepOnCompressedGradient(inputs);
        } else {
            stepLocally(inputs);
            if (action == Action::Synchronize)
                report.compression = synchronize();
        }
        if (!m_timetable.frozenAt(m_counter)) {
            report.variance = measureVariance(inputs);
            if (m_timetable.frozenAt(m_counter + 1)) {
                report.freeze = findMasks();
                m_mean.clearErrors();
            }
        }
        return report;
    }

    void move(const Parameter& parameter, const StepInputs& inputs, bool local) const {
        const FlatGroup& group = *parameter.group;
        run(kernels::Update{parameter.size, group.stateAt(parameter.shardOffset), ratesOf(group),
                            static_cast<float>(inputs.learningRates[group.source]), nullptr, nullptr,
                            local ? maskOf(parameter) : nullptr,
                            local ? m_drifts[parameter.index].data_ptr<float>() : nullptr});
    }

    std::optional<CompressionEvent> stepOnCompressedGradient(const StepInputs& inputs) {
        if (std::exchange(m_masksAreStale, false))
            findMasks();
        m_mean.begin(std::exchange(m_diagnosisDue, false));
        for (const Parameter* parameter : m_compressed)
            m_mean.add(*parameter, {}, 0, gradientOf(*parameter), inputs.localScale);
        m_mean.exchange();
        for (const Parameter* parameter : m_compressed) {
            const at::Tensor momentum = parameter->in(parameter->group->expAvg);
            const at::Tensor gradient = momentum.new_empty({parameter->size});
            m_mean.read(*parameter, {0, parameter->size}, m_masks[parameter->index], gradient);
            momentum.mul_(settingsOf(*parameter->group).beta1).add_(gradient, 1 - settingsOf(*parameter->group).beta1);
            move(*parameter, inputs, false);
        }
        return m_mean.end(m_masks);
    }

    void stepLocally(const StepInputs& inputs) {
        for (const FlatGroup& group : m_state.groups) {
            group.expAvg.mul_(settingsOf(group).beta1)
                .add_(group.gradientShard, (1 - settingsOf(group).beta1) * inputs.localScale);
            m_rateSums[group.source] += inputs.learningRates[group.source];
        }
        for (const Parameter* parameter : m_compressed)
            move(*parameter, inputs, true);
    }

    /// Takes back each rank's own drift, and applies the compressed mean of all.
    std::optional<CompressionEvent> synchronize() {
        const auto denominatorOf = [&](const Parameter& parameter) {
            return parameter.in(parameter.group->expAvgSq).sqrt().add_(settingsOf(*parameter.group).epsilon);
        };
        m_mean.begin(std::exchange(m_diagnosisDue, false));
        for (const Parameter* parameter : m_compressed) {
            const at::Tensor& drift = m_drifts[parameter->index];
            parameter->in(parameter->group->master).sub_(drift);
            m_mean.add(*parameter, drift.mul_(denominatorOf(*parameter)), 1, {}, 0);
        }
        m_mean.exchange();
        for (const Parameter* parameter : m_compressed) {
            const FlatGroup& group = *parameter->group;
            const at::Tensor& mean = m_drifts[parameter->index];
            m_mean.read(*parameter, {0, parameter->size}, m_masks[parameter->index], mean);
            // At a learning rate of zero nothing drifted, and nothing can be told of the momentum.
            if (const double rates = m_rateSums[group.source]; rates > 0)
                parameter->in(group.expAvg).copy_(mean).div_(-rates);
            parameter->in(group.master).addcdiv_(mean, denominatorOf(*parameter));
            mean.zero_();
        }
        m_rateSums.assign(m_rateSums.size(), 0);
        m_state.roundMasters();
        return m_mean.end(m_masks);
    }

    Timetable m_timetable;
    /// These hold each parameter's change, and the sum of each group's learning rates, since the last synchronisation.
    std::vector<at::Tensor> m_drifts;
    std::vector<double> m_rateSums;
    bool m_masksAreStale = true;
    /// Not every step compresses, so a diagnosis waits for one that does.
    bool m_diagnosisDue = false;
};

} // namespace

std::unique_ptr<Optimizer> makeZeroOneAdam(ModelState& state) {
    return std::make_unique<ZeroOneAdam>(state);
}

} // namespace shardscope::training
