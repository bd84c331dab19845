#pragma once

#include "engine/training/block_calls.h"
#include "engine/training/gradient_reducer.h"
#include "engine/training/optimizers/optimizer.h"
#include "engine/training/state/schedules.h"
#include "engine/training/state/script_state.h"

namespace shardscope::training {

class Snapshot;

struct StepResult {
    /// The loss is the mean over the micro-batches of all ranks.
    double loss = 0;
    /// The rate is that of the first group.
    double learningRate = 0;
    /// The norm is taken before clipping. Once gradients stay local, it is the root mean square of the ranks' norms.
    double gradientNorm = 0;
    double lossScale = 1;
    bool skipped = false;
    OptimizerReport optimizer;
};

struct ResumeResult {
    OptimizerReport optimizer;
    /// The notes say what could not be restored exactly.
    std::vector<std::string> notes;
    /// The engine keeps its own hyperparameters, and this says so if the checkpoint has another weight decay.
    std::optional<std::string> changedDecay;
    ScriptState script;
    /// This is the folder of the checkpoint that the given path meant.
    std::string path;
};

struct ResumeOptions {
    bool loadsOptimizer = true;
    /// Without this, frozen parameters and buffers that the checkpoint lacks stay as they are.
    bool strict = true;
};

struct BackwardOptions {
    /// This says whether the step follows. Without it, the config's accumulation steps decide.
    std::optional<bool> isLast;
    /// Without this, the caller has already divided the loss by the accumulation steps.
    bool divides = true;
    bool retainGraph = false;
};

/// Data-parallel training of any module, with ZeRO. Every rank makes the same calls:
///
///     for (Index micro = 0; micro < config.batch.accumulation; ++micro)
///         engine.accumulate([&] { return lossOf(model, nextBatch()); });
///     engine.step();
class Engine {
public:
    using Loss = std::function<at::Tensor()>;

    /// Uses the config's DeepSpeed keys, `seed` and `moe`. The model must outlive the engine. Its parameters move to
    /// the cluster's device and the config's precision.
    Engine(torch::nn::Module& model, const RunConfig& config, const Cluster& cluster, const Initializer& initial = {});
    Engine(ModelParts model, const RunConfig& config, const Cluster& cluster, const Initializer& initial = {});
    ~Engine();

    /// Runs the forward and backward pass of one micro-batch. `loss` returns its mean loss.
    void accumulate(const Loss& loss);
    /// Call this after `config.batch.accumulation` micro-batches. Throws if the gradients are not finite and skipping
    /// the step cannot help. With `diagnose`, a 1-bit optimizer reports its errors.
    StepResult step(bool diagnose = false);
    /// Runs a forward pass without gradients.
    at::Tensor evaluate(const Loss& forward);

    // A caller that runs the forward pass itself uses these in place of accumulate(). At stage 3 it tells blocks() of
    // each call of a block that has no link.

    void beginForward();
    void backward(const at::Tensor& loss, const BackwardOptions& options = {});
    bool isStepDue() const { return m_stepDue; }
    Index microBatches() const { return m_microBatches; }
    BlockCalls& blocks() { return m_calls; }
    ParameterGatherer& gatherer() { return m_gatherer; }
    /// Releases what stage 3 has gathered, and keeps what the model has changed in its parameters.
    void settleParameters();
    /// A module may replace a buffer with another tensor.
    void setBuffers(std::vector<NamedTensor> buffers) { m_state.buffers = std::move(buffers); }
    /// The settings apply from the next step on.
    GroupSettings& settingsOf(std::size_t group) { return m_state.settings.at(group); }
    /// Returns each group's rate in the next step.
    std::vector<double> learningRates() const;

    /// Copies what this rank has to write, so that it stays valid while training goes on.
    Snapshot snapshot() const;
    /// Writes `folder`/global_stepN and `folder`/latest, and returns when all ranks have.
    void save(const fs::path& folder, const ScriptState& script = {}) const;
    /// Loads a whole checkpoint of the same model, whatever its ranks, stage or format. Call it before the first step.
    ResumeResult resume(const fs::path& checkpoint, const ResumeOptions& options = {});
    /// Loads only the weights, as from a Hugging Face folder.
    void loadWeights(const fs::path& checkpoint, bool strict = true);

    const ModelState& state() const { return m_state; }
    const Optimizer& optimizer() const { return *m_optimizer; }
    const Counters& counters() const { return m_counters; }
    /// Returns the bytes of the engine's own tensors, at their peak so far.
    MemoryEvent memory() const;
    /// This is called with "forward", "backward" and "step" as each begins.
    std::function<void(std::string_view)> onPhase = [](std::string_view) {};
    /// This is called just before the optimizer changes anything, with what it will be given.
    std::function<void(const StepInputs&)> beforeUpdate = [](const StepInputs&) {};

private:
    at::Tensor callBlock(std::size_t block, const TensorFunction& forward, const at::Tensor& input);
    at::Tensor callCheckpointed(std::size_t block, const TensorFunction& forward, const at::Tensor& input);
    /// Returns the loss, and the squared norm of the unscaled gradient.
    std::pair<double, double> measureGradients();
    double lossFactor() const;
    void publishMasters();

    const ModelParts m_model;
    ModelState m_state;
    const RunConfig& m_config;
    ParameterGatherer m_gatherer;
    BlockCalls m_calls{m_gatherer};
    GradientReducer m_reducer;
    std::unique_ptr<Optimizer> m_optimizer;
    Counters m_counters;
    Index m_microBatches = 0;
    bool m_stepDue = false;
    at::Tensor m_lossSum;
};

} // namespace shardscope::training
