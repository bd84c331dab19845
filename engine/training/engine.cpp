#include "engine/training/engine.h"

#include "engine/training/snapshot.h"
#include "engine/training/state/device.h"
#include "engine/training/state/divergence.h"
#include "engine/training/state/saved_state.h"
#include "engine/training/state/seeds.h"

#include <c10/util/ScopeExit.h>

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
        if (BlockLink* link = m_model.blocks[block].second)
            link->call = std::bind_front(&Engine::callBlock, this, block);
}

Engine::~Engine() {
    for (const auto& [prefix, link] : m_model.blocks)
        if (link != nullptr)
            link->call = nullptr;
}

at::Tensor Engine::callBlock(std::size_t block, const TensorFunction& forward, const at::Tensor& input) {
    // Other stages gather nothing, and are spared the walk through the graph.
    if (m_config.zero.stage == 3)
        m_calls.enter(block);
    const auto left = c10::make_scope_exit([this] { m_calls.leave(); });
    const bool recomputes = m_config.activationCheckpointing && c10::GradMode::is_enabled();
    return recomputes ? callCheckpointed(block, forward, input) : forward(input);
}

at::Tensor Engine::callCheckpointed(std::size_t block, const TensorFunction& forward, const at::Tensor& input) {
    const auto backward = [this, block, forward, random = randomState(m_state.device), kept = input.detach(),
                           wanted = input.requires_grad()](const at::Tensor& gradient) {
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

/// Dividing makes the sum over ranks and micro-batches the mean.
double Engine::lossFactor() const {
    return m_counters.scaler.scale / static_cast<double>(m_config.batch.accumulation * m_state.world.size());
}

void Engine::accumulate(const Loss& loss) {
    for (const auto& [prefix, link] : m_model.blocks)
        if (link != nullptr)
            link->lossFactor = lossFactor();
    seedRandom(m_state.device, mixed({m_config.seed, m_counters.steps, m_microBatches, m_state.world.rank()}));
    onPhase("forward");
    beginForward();
    backward(loss());
}

void Engine::beginForward() {
    m_gatherer.gatherResident(c10::GradMode::is_enabled() ? Purpose::Training : Purpose::Other);
}

void Engine::backward(const at::Tensor& loss, const BackwardOptions& options) {
    const Index accumulation = m_config.batch.accumulation;
    if (m_stepDue)
        refuse("step() is due after {} micro-batches, as gradient_accumulation_steps says", accumulation);
    const c10::AutoGradMode gradients(true);
    const at::Tensor value = loss.to(at::kFloat).reshape({}).mul(options.divides ? 1 : accumulation);
    m_lossSum.add_(value.detach());

    onPhase("backward");
    const bool first = m_microBatches++ == 0;
    m_stepDue = options.isLast.value_or(m_microBatches >= accumulation);
    m_reducer.begin(first, [&](const FlatGroup& group) { return m_stepDue && m_optimizer->wantsSum(group); });
    m_calls.backward(value.mul(lossFactor()), options.retainGraph);
    m_reducer.finish();
}

void Engine::settleParameters() {
    m_gatherer.releaseAll();
    if (m_config.zero.stage < 3)
        for (Parameter& parameter : m_state.parameters)
            m_state.keepChanges(parameter);
    for (const Parameter& parameter : m_state.frozen)
        if (parameter.tensor.requires_grad())
            refuse("{} was frozen when the engine started, and cannot be trained now; make a new engine",
                   parameter.name);
}

std::vector<double> Engine::learningRates() const {
    std::vector<double> rates;
    for (const GroupSettings& group : m_state.settings)
        rates.push_back(learningRateAt(m_config.scheduler, group.learningRate, m_counters.schedulerIteration));
    return rates;
}

std::pair<double, double> Engine::measureGradients() {
    const auto ranks = static_cast<double>(m_state.world.size());
    // The sums are the loss, each group's squares, and the trace of the blocks, which NCCL does not compare by itself.
    const at::Tensor sums = m_lossSum.new_zeros({2 + std::ssize(m_state.groups)});
    sums[0].copy_(m_lossSum);
    const auto trace = static_cast<double>(m_gatherer.takeTrace());
    sums[-1].fill_(trace);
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
    if (total[totals.numel() - 1] != trace * ranks)
        fail("{}", unevenCalls);
    const double squares = std::inner_product(weights.begin(), weights.end(), total + 1, 0.0);
    return {total[0] / (ranks * static_cast<double>(m_microBatches)), squares / std::pow(m_counters.scaler.scale, 2)};
}

StepResult Engine::step(bool diagnose) {
    if (!m_stepDue)
        refuse("step() came after {} of {} micro-batches", m_microBatches, m_config.batch.accumulation);
    onPhase("step");
    const c10::NoGradGuard noGrad;
    settleParameters();
    m_calls.forget();
    const auto [loss, squares] = measureGradients();
    m_lossSum.zero_();
    const Index samples = m_config.batch.total / m_config.batch.accumulation * std::exchange(m_microBatches, 0);
    m_stepDue = false;

    StepInputs inputs{.learningRates = learningRates(), .diagnose = diagnose};
    StepResult result{loss, inputs.learningRates.front(), std::sqrt(squares), m_counters.scaler.scale,
                      !std::isfinite(squares)};
    const Index step = m_counters.steps + 1;
    judgeGradients(m_config, result, step, m_counters.scaler);
    m_counters.steps = step;
    m_counters.samples += samples;
    if (result.skipped) {
        ++m_counters.skippedSteps;
        return result;
    }
    const double limit = m_config.gradientClipping;
    inputs.summedScale = (limit > 0 ? std::min(1.0, limit / (result.gradientNorm + 1e-6)) : 1) / result.lossScale;
    inputs.localScale = inputs.summedScale * m_state.world.size();
    beforeUpdate(inputs);
    result.optimizer = m_optimizer->step(inputs);
    m_state.shareWeights();
    ++m_counters.schedulerIteration;
    return result;
}

at::Tensor Engine::evaluate(const Loss& forward) {
    const c10::NoGradGuard noGrad;
    beginForward();
    at::Tensor result = forward().clone(); // it may be a view of a parameter that is about to be released
    m_gatherer.releaseAll();
    return result;
}

Snapshot Engine::snapshot() const {
    Snapshot taken(m_state, *m_optimizer, m_counters);
    taken.copyValues();
    return taken;
}

void Engine::save(const fs::path& folder, const ScriptState& script) const {
    const Communicator& world = m_state.world;
    // A caller that catches the error and trains on must find all ranks at the same point.
    const auto together = [&](bool takesPart, const std::function<void()>& work) {
        std::exception_ptr error;
        try {
            if (takesPart)
                work();
        } catch (const std::exception&) {
            error = std::current_exception();
        }
        const double failures = world.sum(std::vector{error ? 1.0 : 0.0}).front();
        if (error)
            std::rethrow_exception(error);
        if (failures > 0)
            fail("the checkpoint was not saved, because another rank could not do its part");
    };
    Snapshot taken(m_state, *m_optimizer, m_counters, script);
    together(world.rank() == 0, [&] { Snapshot::discardUnpublished(folder); });
    together(true, [&] {
        taken.copyValues();
        taken.requireFinite(m_config);
        Task task;
        taken.write(folder, task);
    });
    together(world.rank() == 0, [&] { Snapshot::publish(folder, taken.tag(), script.updatesLatest); });
}

void Engine::publishMasters() {
    m_state.roundMasters();
    m_state.shareWeights();
}

ResumeResult Engine::resume(const fs::path& checkpoint, const ResumeOptions& options) {
    if (m_counters.steps > 0 && m_config.optimizer.compresses())
        refuse("a 1-bit optimizer can load a checkpoint only before its first step");
    const c10::NoGradGuard noGrad;
    settleParameters();
    const SavedState saved(checkpoint, m_state);
    saved.loadWeights(options.strict);
    m_counters = saved.counters();
    m_microBatches = 0;
    m_stepDue = false;
    m_lossSum.zero_();
    ResumeResult result{.script = saved.scriptState(), .path = saved.path()};
    if (options.loadsOptimizer) {
        saved.loadMoments();
        result.optimizer = m_optimizer->restore(saved);
        result.notes = saved.notes();
        result.changedDecay = saved.changedDecay();
    }
    saved.checkReads();
    publishMasters();
    saved.restoreTraffic();
    return result;
}

void Engine::loadWeights(const fs::path& checkpoint, bool strict) {
    const c10::NoGradGuard noGrad;
    settleParameters();
    const SavedState saved(checkpoint, m_state);
    saved.loadWeights(strict);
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
        memory.weights += bytesUnder(parameter.shard.defined() ? parameter.shard : parameter.tensor);
    return memory;
}

} // namespace shardscope::training
