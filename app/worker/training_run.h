#pragma once

#include "app/worker/background_saver.h"
#include "app/worker/trained_model.h"

#include <csignal>

namespace shardscope::training {

/// One rank's share of one attempt of a run.
class TrainingRun {
public:
    TrainingRun(const RunFolder& folder, const Attempt& attempt, const RunConfig& config, const Cluster& cluster,
                RankReporter& reporter, TrainedModel& model, const TrainingData& data);

    /// Trains until the last step, a stop request, or `stopSignal` on any rank. The last step done is saved, unless
    /// training has diverged.
    EndEvent run(const volatile std::sig_atomic_t& stopSignal);
    Index stepsDone() const { return m_engine->counters().steps; }
    /// Returns the phase that this rank entered last, and its step.
    std::pair<std::string, Index> position() const { return {m_phase, m_phaseStep}; }

private:
    struct AgreedRequests {
        bool save = false;
        std::string stopReason;
    };

    void load();
    void train();
    /// Returns the mean over the first `total` validation sequences. Throws unless it is finite.
    double validationLoss(Index total);
    void validate();
    void showSamples();
    void finishSaving();
    void exportModel();
    EndEvent trainToTheEnd(const volatile std::sig_atomic_t& stopSignal);
    AgreedRequests agree(bool signalled);
    void report(OptimizerReport report, Index step);
    void reportMemory();
    void enter(std::string_view phase, Index step);

    const RunFolder& m_folder;
    const Attempt& m_attempt;
    const RunConfig& m_config;
    const Communicator& m_world;
    RankReporter& m_reporter;
    TrainedModel& m_model;
    const TrainingData& m_data;
    const std::unique_ptr<Engine> m_engine;
    BackgroundSaver m_saver;
    std::string m_phase;
    Index m_phaseStep = 0;
    /// The peaks are reset with each MemoryEvent.
    std::map<std::string, Index> m_peaks;
};

} // namespace shardscope::training
