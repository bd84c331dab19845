#pragma once

#include "engine/messages/events.h"
#include "engine/training/state/model_state.h"

#include <map>

namespace shardscope::training {

class SavedState;

struct StepInputs {
    /// Each of ModelState::settings has one rate.
    std::vector<double> learningRates;
    /// These factors turn a group's gradients into the clipped mean over the ranks, if they were summed, or else into
    /// this rank's own clipped gradient.
    double summedScale = 1;
    double localScale = 1;
    bool diagnose = false;
};

/// What a step has to tell. The events' `step` is left to the caller, except that a freeze counts its updates.
struct OptimizerReport {
    bool compressed = false;
    std::optional<CompressionEvent> compression;
    std::optional<VarianceEvent> variance;
    std::optional<FreezeEvent> freeze;
};

/// State beyond the masters and the two moments, for a checkpoint.
struct ExtraState {
    /// These are the same on every rank, and go by Parameter::index: tensors by their role, and numbers.
    std::map<std::size_t, std::vector<NamedTensor>> shared;
    std::map<std::size_t, Json> scalars;
    /// These are this rank's own, and go into its side file.
    std::vector<NamedTensor> local;
    Json values = Json::Object();
};

/// Updates the masters and the weight shards. Every rank makes the same calls.
class Optimizer {
public:
    explicit Optimizer(ModelState& state) : m_state(state), m_config(state.config.optimizer) {}
    virtual ~Optimizer() = default;

    /// Tells whether the next step wants the group's gradients summed over the ranks.
    virtual bool wantsSum(const FlatGroup&) const { return true; }
    OptimizerReport step(const StepInputs& inputs);
    /// Returns DeepSpeed's `step` of the last update.
    Index counter() const { return m_counter; }

    virtual ExtraState extraState() const { return {}; }
    /// Call this after the masters and moments have been loaded.
    virtual OptimizerReport restore(const SavedState& saved);
    /// These count what it holds besides the groups' buffers: further moments, and what compression needs.
    virtual Index momentBytes() const { return 0; }
    virtual Index bufferBytes() const { return 0; }

protected:
    virtual OptimizerReport update(const StepInputs& inputs) = 0;

    const GroupSettings& settingsOf(const FlatGroup& group) const { return m_state.settings[group.source]; }
    kernels::Rates ratesOf(const FlatGroup& group) const;
    void run(const kernels::Pass& pass) const;
    /// Makes a step without bias correction. With `decoupled`, the weights decay as in AdamW.
    kernels::AdamStep adamStep(const FlatGroup& group, const at::Tensor& gradients, const StepInputs& inputs,
                               bool decoupled) const;
    /// Updates both moments. Returns LAMB's trust ratio for each of the group's members, from norms of full tensors.
    at::Tensor lambMoments(const FlatGroup& group, const at::Tensor& gradients, double gradientScale) const;
    void lambUpdate(const FlatGroup& group, double stepSize, const at::Tensor& ratios) const;

    ModelState& m_state;
    const OptimizerConfig& m_config;
    Index m_counter = 0;
};

std::unique_ptr<Optimizer> makeOptimizer(ModelState& state);

} // namespace shardscope::training
