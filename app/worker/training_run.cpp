#include "app/worker/training_run.h"

#include "engine/conversion/execute.h"
#include "engine/conversion/planning.h"
#include "engine/formats/open.h"
#include "engine/formats/series.h"
#include "engine/support/memory.h"
#include "engine/training/state/device.h"
#include "engine/training/state/divergence.h"

#include <ATen/ops/from_blob.h>

#include <cmath>

namespace shardscope::training {
namespace {

bool isMultiple(Index step, Index interval) {
    return interval > 0 && step % interval == 0;
}

constexpr Index samplesShown = 2;

} // namespace

at::Tensor idsOn(at::Device device, std::vector<Index> ids, Index rows) {
    return copyTo(device, at::from_blob(ids.data(), {std::ssize(ids)}, at::kLong)).view({rows, -1});
}

TrainingRun::TrainingRun(const RunFolder& folder, const Attempt& attempt, const RunConfig& config,
                         const Cluster& cluster, RankReporter& reporter, TrainedModel& model, const TrainingData& data)
    : m_folder(folder), m_attempt(attempt), m_config(config), m_world(cluster.world()), m_reporter(reporter),
      m_model(model), m_data(data), m_engine(model.makeEngine(config, cluster, !attempt.resume.empty())),
      m_saver(*m_engine, folder.checkpoints(), folder.attemptFolder(attempt.number) / "diverged", reporter) {
    m_engine->onPhase = [this](std::string_view phase) {
        enter(phase, stepsDone() + 1);
        if (phase == "step")
            m_saver.awaitCopy();
    };
}

void TrainingRun::enter(std::string_view phase, Index step) {
    Index& peak = m_peaks[std::exchange(m_phase, phase)];
    peak = std::max(peak, takePeakBytes(m_engine->state().device));
    m_phaseStep = step;
    m_reporter.enter(phase, step);
}

void TrainingRun::load() {
    enter("load", m_attempt.resumeStep);
    ResumeResult resumed;
    if (!m_attempt.resume.empty())
        resumed = m_engine->resume(m_folder.checkpointToLoad(m_attempt));
    if (resumed.changedDecay)
        resumed.notes.push_back(*resumed.changedDecay);

    StartEvent start{stepsDone(), describe(m_engine->state().device)};
    for (const Parameter& parameter : m_engine->state().parameters) {
        start.tensors.push_back(parameter.name);
        start.elements.push_back(parameter.size);
    }
    m_reporter.record(start);
    if (m_world.rank() == 0)
        for (const std::string& note : resumed.notes)
            m_reporter.record(LogEvent{stepsDone(), Severity::Note, note});
    if (std::optional<FreezeEvent>& freeze = resumed.optimizer.freeze)
        report({.freeze = freeze}, freeze->step);
}

void TrainingRun::report(OptimizerReport report, Index step) {
    const auto record = [&](auto& event) {
        event.step = step;
        m_reporter.record(event);
    };
    if (report.compression)
        record(*report.compression);
    if (report.variance && m_world.rank() == 0)
        record(*report.variance);
    if (report.freeze && m_world.rank() == 0)
        record(*report.freeze);
}

void TrainingRun::train() {
    const Index step = stepsDone() + 1;
    const bool diagnose = isMultiple(step, m_config.diagnosticsInterval);
    const Traffic& traffic = m_world.traffic();
    const double communicated = traffic.communicationSeconds;
    const double waited = traffic.waitingSeconds;
    const Stopwatch stopwatch;

    const BatchConfig& batch = m_config.batch;
    std::vector<Batch> batches;
    double learnt = 0;
    for (Index micro = 0; micro < batch.accumulation; ++micro) {
        const Index first = m_engine->counters().samples + (micro * m_world.size() + m_world.rank()) * batch.micro;
        learnt += static_cast<double>(batches.emplace_back(m_data.training(first, batch.micro)).learnt());
    }
    // Every token that is learnt weighs the same, however the step's sequences are divided.
    const bool isEven = batches.front().labels.empty();
    const double mean =
        isEven ? 0
               : m_world.sum(std::vector{learnt}).front() / static_cast<double>(batch.accumulation * m_world.size());
    for (const Batch& micro : batches)
        m_engine->accumulate([&] {
            const at::Tensor loss = m_model.loss(micro);
            return mean == 0 ? loss : loss.mul(static_cast<double>(micro.learnt()) / mean);
        });
    const StepResult result = m_engine->step(diagnose);
    if (std::isfinite(result.loss))
        m_saver.approve();
    std::optional<ExpertEvent> experts = m_model.takeExpertLoad(diagnose);

    StepEvent event{.step = step,
                    .loss = result.loss,
                    .lr = result.learningRate,
                    .gradNorm = result.gradientNorm,
                    .skipped = result.skipped,
                    .compressed = result.optimizer.compressed,
                    .seconds = stopwatch.seconds(),
                    .communication = traffic.communicationSeconds - communicated,
                    .waiting = traffic.waitingSeconds - waited,
                    .bytesSent = traffic.trainingBytes,
                    .diagnosticBytes = traffic.otherBytes};
    event.compute = std::max(0.0, event.seconds - event.communication - event.waiting);
    if (m_config.model.family == ModelFamily::External) {
        event.tokens = 0;
        for (const Batch& micro : batches)
            *event.tokens += micro.rows * (micro.length() - 1) * m_world.size();
    }
    if (m_config.precision == Precision::Fp16)
        event.lossScale = result.lossScale;
    m_reporter.record(event);
    report(result.optimizer, step);
    if (experts && m_world.rank() == 0) {
        experts->step = step;
        m_reporter.record(*experts);
    }
}

double TrainingRun::validationLoss(Index total) {
    const Index micro = m_config.batch.micro;
    std::vector<double> sums(2);
    m_model.setTraining(false);
    for (Index round = 0; round < total; round += micro * m_world.size()) {
        enter("validate", stepsDone());
        // A rank that has no sequences left still takes part in the collectives of stage 3 and of the experts.
        const Index first = round + m_world.rank() * micro;
        const Index count = std::clamp(total - first, Index{0}, micro);
        const Batch batch = count > 0 ? m_data.validation(first, count) : m_data.validation(0, 1);
        const auto learnt = static_cast<double>(count > 0 ? batch.learnt() : 0);
        sums[0] += m_engine->evaluate([&] { return m_model.loss(batch); }).item<double>() * learnt;
        sums[1] += learnt;
    }
    m_model.setTraining(true);
    sums = m_world.sum(sums);
    const double loss = sums[0] / std::max(1.0, sums[1]);
    if (std::isfinite(loss)) {
        m_saver.approve();
        return loss;
    }
    if (m_world.rank() == 0)
        m_reporter.record(ValidationEvent{stepsDone(), loss});
    throw Divergence(describeDivergence(m_config, stepsDone(),
                                        fmt::format("the validation loss after step {} is not finite", stepsDone())));
}

void TrainingRun::validate() {
    const double loss = validationLoss(m_data.validationSequences());
    if (m_world.rank() == 0)
        m_reporter.record(ValidationEvent{stepsDone(), loss});
}

void TrainingRun::showSamples() {
    m_model.setTraining(false);
    for (Index at = 0; at < std::min(samplesShown, m_data.validationSequences()); ++at) {
        enter("validate", stepsDone());
        if (const auto text = m_model.sample(m_data.validation(at, 1)); text && m_world.rank() == 0)
            m_reporter.record(LogEvent{stepsDone(), Severity::Note, *text});
    }
    m_engine->settleParameters();
    m_model.setTraining(true);
}

/// The folder is named after its step, so that a run which is taken further leaves no older model in its place.
void TrainingRun::exportModel() {
    if (m_world.rank() == 0) {
        const fs::path folder = m_folder.path() / fmt::format("model-{}", stepsDone());
        const MergeRequest merge{
            .destination = folder, .dtype = std::string(nameOf(m_config.precision)), .write = {.force = true}};
        const auto saved =
            std::make_shared<const Layout>(openCheckpoint(m_folder.checkpoints() / tagOfStep(stepsDone())));
        Task task([this](const Progress&) { m_reporter.enter("save", stepsDone()); });
        execute(*planConversion({.merge = merge}, saved), folder, merge.write, task);
        m_reporter.record(LogEvent{stepsDone(), Severity::Note, "the trained model is in " + folder.string()});
    }
    m_world.barrier();
}

void TrainingRun::finishSaving() {
    enter("save", stepsDone());
    m_saver.finish();
}

void TrainingRun::reportMemory() {
    enter(m_phase, stepsDone());
    MemoryEvent memory = m_engine->memory();
    memory.step = stepsDone();
    for (const char* phase : {"forward", "backward", "step", "save"})
        if (m_peaks.contains(phase))
            memory.phases.push_back({phase, m_peaks[phase]});
    memory.resident = memoryUse().resident;
    if (!m_engine->state().device.is_cpu())
        memory.device = std::ranges::max(memory.phases, {}, &PhaseMemory::bytes).bytes;
    m_peaks.clear();
    m_reporter.record(memory);
}

TrainingRun::AgreedRequests TrainingRun::agree(bool signalled) {
    const auto requested = [&](RunRequest request) {
        return m_world.rank() == 0 && m_folder.takeRequest(m_attempt.number, request) ? 1.0 : 0.0;
    };
    const std::vector<double> votes = m_world.sum(std::vector{requested(RunRequest::Save), requested(RunRequest::Stop),
                                                              signalled ? 1.0 : 0.0, m_saver.writing() ? 1.0 : 0.0});
    if (votes[3] == 0)
        m_saver.publish();
    return {votes[0] > 0, votes[1] > 0 ? "stopped on request" : votes[2] > 0 ? "stopped by a signal" : ""};
}

EndEvent TrainingRun::run(const volatile std::sig_atomic_t& stopSignal) {
    load();
    try {
        return trainToTheEnd(stopSignal);
    } catch (const Divergence&) {
        // A checkpoint that is still being written may be the last good one.
        finishSaving();
        m_world.barrier();
        throw;
    }
}

EndEvent TrainingRun::trainToTheEnd(const volatile std::sig_atomic_t& stopSignal) {
    const Index first = stepsDone() + 1;
    const bool fineTunes = !m_config.model.pretrained.empty();
    if (fineTunes && stepsDone() == 0) {
        validate();
        showSamples();
    }
    std::string stopReason;
    while (stepsDone() < m_config.steps && stopReason.empty()) {
        train();
        const Index step = stepsDone();
        const AgreedRequests agreed = agree(stopSignal != 0);
        stopReason = step == m_attempt.until ? fmt::format("reached step {}, as asked", step) : agreed.stopReason;
        const bool last = step == m_config.steps || !stopReason.empty();
        if (last || agreed.save || isMultiple(step, m_config.saveInterval)) {
            enter("save", step);
            m_saver.start();
        }
        // After a signal, time may be short, so one sequence has to do as the proof of the last checkpoint.
        if (!agreed.stopReason.empty()) {
            validationLoss(1);
            finishSaving();
        }
        if (last || isMultiple(step, m_config.data.validationInterval)) {
            validate();
            if (agreed.stopReason.empty())
                showSamples();
        }
        if (last)
            finishSaving();
        if (last || step == first || isMultiple(step, m_config.diagnosticsInterval))
            reportMemory();
    }
    if (stepsDone() < m_config.steps)
        return {stepsDone(), RunState::Stopped, stopReason};
    if (fineTunes)
        exportModel();
    return {stepsDone(), RunState::Finished};
}

} // namespace shardscope::training
