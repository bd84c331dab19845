#include "engine/training/engine.h"

#include "engine/training/snapshot.h"
#include "engine/training/state/device.h"
#include "engine/training/state/divergence.h"
#include "engine/training/state/saved_state.h"
#include "engine/training/state/seeds.h"

#include <cmath>
#include <numeric>

namespace shardscope::training {
namespace {

/// Updates the loss scale. Throws if the gradients are not finite and skipping the step cannot help.
void judgeGradients(const RunConfig& config, const StepResult& result, Index step, LossScaler& scaler) {
    const bool fp16 = config.precision == Precision::Fp16;
    const bool skips = fp16 || (config.precision == Precision::Bf16 && config.checkGradOverflow);
    const LossScaleConfig scaling = fp16 ? config.lossScale : LossScaleConfig{.fixed = 1};
    if (skips ? scaler.update(scaling, result.skipped) : !result.skipped)
        return;
    if (fp16 && !isFrozenAt(config, step))
        throw Divergence(fmt::format(
            "fp16 overflowed in {} steps in a row, up to step {}, and the loss scale cannot go below {}. {}",
            scaler.overflowsInARow, step, result.lossScale,
            std::isfinite(result.loss)
                ? "Lower loss_scale or min_loss_scale, or use bf16"
                : "The forward pass itself overflows, which no scale can mend: use bf16 or fp32"));
    const std::string steps = scaler.overflowsInARow > 1
                                  ? fmt::format("steps {} to {}", step - scaler.overflowsInARow + 1, step)
                                  : fmt::format("step {}", step);
    throw Divergence(describeDivergence(
        config, step, fmt::format("the gradients of {} are not finite (loss {:.4g})", steps, result.loss)));
}

} // namespace

Engine::Engine(torch::nn::Module& model, const RunConfig& config, const Cluster& cluster, const Initializer& initial)
    : Engine(partsOf(model), config, cluster, initial) {}

Engine::Engine(ModelParts model, const RunConfig& config, const Cluster& cluster, const Initializer& initial)
    : m_model(std::move(model)), m_state(m_model, config, cluster, initial), m_config(m_state.config),
      m_gatherer(m_state, m_model), m_reducer(m_state), m_optimizer(makeOptimizer(m_state)),
      m_lossSum(m_state.groups.front().master.new_zeros({}, at::kDouble)) {
    if (config.precision == Precision::Fp16)
        m_counters.scaler = LossScaler::initial(config.lossScale);
    for (std::size_t block = 0; block < m_model.blocks.size(); ++block)
        m_model.blocks[block].second->call = std::bind_front(&Engine::callBlock, this, block);
}

Engine::~Engine() {
    for (const auto& [prefix, link] : m_model.blocks)
        link->call = nullptr;
}

at::Tensor Engine::callBlock(std::size_t block, const TensorFunction& forward, const at::Tensor& input) {
    m_gatherer.enter(block, 1);
    if (m_config.activationCheckpointing && c10::GradMode::is_enabled())
        return callCheckpointed(block, forward, input);
    at::Tensor output = forward(input);
    // Autograd runs later operations first, so by now it has finished with every later block.
    if (m_config.zero.stage == 3 && output.requires_grad())
        output.register_hook([this, block](const at::Tensor&) { m_gatherer.enter(block, -1); });
    return output;
}

at::Tensor Engine::callCheckpointed(std::size_t block, const TensorFunction& forward, const at::Tensor& input) {
    const auto backward = [this, block, forward, random = randomState(m_state.device), kept = input.detach(),
                           wanted = input.requires_grad()](const at::Tensor& gradient) {
        m_gatherer.enter(block, -1);
        BlockLink& link = *m_model.blocks[block].second;
        const c10::AutoGradMode gradients(true);
        const at::Tensor later = randomState(m_state.device);
        setRandomState(m_state.device, random);
        link.recomputing = true;
        const at::Tensor output = forward(kept.requires_grad_(wanted));
        link.recomputing = false;
        setRandomState(m_state.device, later);
        if (output.requires_grad())
            output.backward(gradient);
        return kept.grad();
    };
    return withGradient(input, forward, backward);
}

void Engine::accumulate(const Loss& loss) {
    const Index accumulation = m_config.batch.accumulation;
    if (m_microBatches == accumulation)
        refuse("step() is due after {} micro-batches, as gradient_accumulation_steps says", accumulation);
    // Dividing here makes the sum over ranks and micro-batches the mean.
    const double factor = m_counters.scaler.scale / static_cast<double>(accumulation * m_state.world.size());
    for (const auto& [prefix, link] : m_model.blocks)
        link->lossFactor = factor;
    seedRandom(m_state.device, mixed({m_config.seed, m_counters.steps, m_microBatches, m_state.world.rank()}));

    onPhase("forward");
    m_gatherer.gatherResident(Purpose::Training);
    const at::Tensor value = loss().to(at::kFloat);
    m_lossSum.add_(value.detach());

    onPhase("backward");
    const bool first = m_microBatches++ == 0;
    m_reducer.begin(
        first, [&](const FlatGroup& group) { return m_microBatches == accumulation && m_optimizer->wantsSum(group); });
    value.mul(factor).backward();
    m_gatherer.releaseBlocks();
    m_reducer.finish();
}

std::pair<double, double> Engine::measureGradients() {
    const auto ranks = static_cast<double>(m_state.world.size());
    // The sums are the loss, and then each group's squares.
    const at::Tensor sums = m_lossSum.new_zeros({1 + std::ssize(m_state.groups)});
    sums[0].copy_(m_lossSum);
    std::vector<double> weights;
    for (const FlatGroup& group : m_state.groups) {
        const bool summed = m_optimizer->wantsSum(group);
        const at::Tensor& gradients = summed ? group.gradientShard : group.gradients;
        // Every element counts once. A local gradient was divided by the ranks, and its squares are averaged.
        weights.push_back(!summed ? ranks : m_config.zero.stage == 0 ? 1.0 / group.replicas.size() : 1);
        runPass(m_state.device,
                kernels::SumSquares{gradients.numel(), numbersOf(gradients), sums.data_ptr<double>() + weights.size()});
    }
    m_state.world.sum(sums);
    const at::Tensor totals = sums.cpu(); // the one place where a step waits for a GPU
    m_state.world.settle();
    const double* total = totals.data_ptr<double>();
    const double squares = std::inner_product(weights.begin(), weights.end(), total + 1, 0.0);
    return {total[0] / (ranks * static_cast<double>(m_microBatches)), squares / std::pow(m_counters.scaler.scale, 2)};
}

StepResult Engine::step(bool diagnose) {
    if (m_microBatches != m_config.batch.accumulation)
        refuse("step() came after {} of {} micro-batches", m_microBatches, m_config.batch.accumulation);
    onPhase("step");
    const c10::NoGradGuard noGrad;
    m_gatherer.releaseAll();
    const auto [loss, squares] = measureGradients();
    m_lossSum.zero_();
    m_microBatches = 0;

    StepInputs inputs{.diagnose = diagnose};
    for (const GroupSettings& group : m_state.settings)
        inputs.learningRates.push_back(
            learningRateAt(m_config.scheduler, group.learningRate, m_counters.schedulerIteration));
    StepResult result{loss, inputs.learningRates.front(), std::sqrt(squares), m_counters.scaler.scale,
                      !std::isfinite(squares)};
    const Index step = m_counters.steps + 1;
    judgeGradients(m_config, result, step, m_counters.scaler);
    m_counters.steps = step;
    m_counters.samples += m_config.batch.total;
    if (result.skipped) {
        ++m_counters.skippedSteps;
        return result;
    }
    const double limit = m_config.gradientClipping;
    inputs.summedScale = (limit > 0 ? std::min(1.0, limit / (result.gradientNorm + 1e-6)) : 1) / result.lossScale;
    inputs.localScale = inputs.summedScale * m_state.world.size();
    result.optimizer = m_optimizer->step(inputs);
    m_state.shareWeights();
    ++m_counters.schedulerIteration;
    return result;
}

at::Tensor Engine::evaluate(const Loss& forward) {
    const c10::NoGradGuard noGrad;
    m_gatherer.gatherResident(Purpose::Other);
    at::Tensor result = forward().clone(); // it may be a view of a parameter that is about to be released
    m_gatherer.releaseAll();
    return result;
}

Snapshot Engine::snapshot() const {
    Snapshot taken(m_state, *m_optimizer, m_counters);
    taken.copyValues();
    return taken;
}

void Engine::save(const fs::path& folder) const {
    const Communicator& world = m_state.world;
    if (world.rank() == 0)
        Snapshot::discardUnpublished(folder);
    world.barrier();
    const Snapshot taken = snapshot();
    Task task;
    taken.write(folder, task);
    world.barrier();
    if (world.rank() == 0)
        Snapshot::publish(folder, taken.tag());
    world.barrier();
}

void Engine::publishMasters() {
    m_gatherer.releaseAll();
    m_state.roundMasters();
    m_state.shareWeights();
}

ResumeResult Engine::resume(const fs::path& checkpoint) {
    const c10::NoGradGuard noGrad;
    const SavedState saved(checkpoint, m_state);
    saved.loadWeights();
    saved.loadMoments();
    m_counters = saved.counters();
    ResumeResult result{m_optimizer->restore(saved), saved.notes()};
    saved.checkReads();
    publishMasters();
    saved.restoreTraffic();
    return result;
}

void Engine::loadWeights(const fs::path& checkpoint) {
    const c10::NoGradGuard noGrad;
    const SavedState saved(checkpoint, m_state);
    saved.loadWeights();
    saved.checkReads();
    const Index sent = m_state.world.traffic().trainingBytes;
    publishMasters();
    m_state.world.traffic().trainingBytes = sent;
}

MemoryEvent Engine::memory() const {
    MemoryEvent memory{.optimizer = m_optimizer->momentBytes(),
                       .buffers = m_reducer.peakBucketBytes() + m_gatherer.peakBytes() + m_optimizer->bufferBytes()};
    const auto bytesUnder = [](const at::Tensor& tensor) { return static_cast<Index>(tensor.storage().nbytes()); };
    for (const FlatGroup& group : m_state.groups) {
        memory.weights += bytesUnder(group.weightShard);
        memory.gradients += bytesUnder(group.gradientShard);
        memory.optimizer += (group.master.is_same(group.weightShard) ? 8 : 12) * group.shardSize;
    }
    for (const Parameter& parameter : m_state.frozen)
        memory.weights += bytesUnder(parameter.tensor);
    return memory;
}

} // namespace shardscope::training
