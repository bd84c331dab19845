#pragma once

#include "engine/messages/runs.h"
#include "engine/runs/folder/event_file.h"
#include "engine/runs/folder/run_folder.h"
#include "engine/runs/watch/layer_history.h"
#include "engine/runs/watch/series.h"
#include "engine/support/task.h"

#include <deque>
#include <map>

namespace shardscope {

/// Returns the Euclidean norm of all tensors, from that of each.
double totalNorm(const std::vector<float>& norms);

/// What one rank of a run has reported, over all attempts.
struct RankHistory {
    std::string device;
    std::vector<std::string> tensors;
    std::vector<Index> elements;
    std::deque<StepEvent> recentSteps;
    std::optional<MemoryEvent> memory;
    /// The first ranks keep all of these events, and the others only the last.
    std::vector<CompressionEvent> compression;
};

struct RankAnomaly {
    int rank = 0;
    AnomalyEvent event;
};

/// All that a run's event files say, without the steps that a resume went back on. update() reads only what is new.
class RunHistory {
public:
    /// The files of later ranks are read only near their ends.
    static constexpr int detailedRanks = 8;

    /// Of the layers' samples that no index covers, each attempt's last `layerBytes` are read.
    explicit RunHistory(const fs::path& folder, Index layerBytes = std::numeric_limits<Index>::max())
        : layers(RunFolder(folder)), m_run(folder), m_layerBytes(layerBytes) {}
    /// May be cancelled, and then goes on from there the next time.
    void update(Task& task);

    const RunFolder& run() const { return m_run; }
    const Attempt& attempt() const { return m_attempt; }
    const RunConfig& config() const { return m_config; }
    const Prediction& prediction() const { return m_prediction; }

    /// docs/runs.md lists the names of the series.
    std::map<std::string, Series, std::less<>> series;
    std::vector<RankHistory> ranks;
    std::map<Index, std::string> checkpointTags;
    std::vector<Index> resumes;
    std::optional<FreezeEvent> freeze;
    std::optional<ExpertEvent> experts;
    LayerHistory layers;
    std::multimap<Index, RankAnomaly> anomalies;
    /// The last attempt has started after this step. A script shows that only once it trains.
    std::optional<Index> startStep;
    /// Returns the step at which the variance froze, counted as the config's `freeze_step` is.
    std::optional<Index> freezeStep() const;
    /// Returns the attempt that took the step.
    int attemptAt(Index step) const;
    /// A series that nothing has reported is empty.
    const Series& seriesOf(std::string_view name) const;
    /// Returns the last lines, with the findings before launch and what is wrong with the files.
    std::vector<LogLine> log() const;

private:
    void beginAttempt(int number);
    void adopt(Attempt attempt);
    void rewindTo(Index step);
    void readAttempt(Task& task);
    bool isVoid(const Event& event) const;
    void readAnomalies(Task& task);
    void readSamples(Task& task);
    void resumeFromIndex();
    void writeIndex();
    void addLine(LogLine line);
    void add(int rank, const Event& event);
    void addStep(const StepEvent& step);
    void addTraffic(const StepEvent& step);
    void addScalars(const ScalarsEvent& scalars);
    void addCompression(int rank, const CompressionEvent& event);

    /// A rank of a watched script writes its samples and its anomalies to files of their own.
    struct ProbeTails {
        EventTail layers;
        EventTail anomalies;
        Index lastSample = 0;
    };

    RunFolder m_run;
    Index m_layerBytes;
    Attempt m_attempt{.number = 0};
    RunConfig m_config;
    Prediction m_prediction;
    std::vector<EventTail> m_tails;
    std::vector<ProbeTails> m_probeTails;
    /// The index waits here until its attempt is reached.
    std::optional<LayerIndex> m_index;
    Index m_unindexedBytes = 0;
    bool m_lacksSamples = false;
    /// A launcher may start a script again within an attempt. Each time, what was written before this time about the
    /// steps after this one is void.
    std::vector<std::pair<double, Index>> m_restarts;
    double m_lastEventTime = 0;
    std::map<Index, int> m_attemptsByStart;
    std::deque<LogLine> m_log;
};

// A process keeps the histories of the last few runs that it was asked about, so that it reads each event once.

/// The folder is one of our runs, or another trainer's.
RunReport reportOnRun(const fs::path& folder, const StepWindow& window, Task& task, const WantedTags& tags = {});
/// Calls `use` with the history of one of our runs, which no other thread changes meanwhile.
void withHistory(const fs::path& folder, Task& task, const std::function<void(const RunHistory&)>& use);
/// Returns what tells one run from another, as one flat object.
Json settingsOf(const Attempt& attempt, const RunStatus& status);
/// Gives all that `status` shows, alerts included. With `again`, what is read is kept for the next call.
RunStatus fullStatusOf(const fs::path& folder, Task& task, bool again = false);
RunLayersReply reportOnLayers(const RunLayersRequest& request, Task& task);
RunLogReply readRunLog(const RunLogRequest& request);
CompressionReport reportOnCompression(const CompressionRequest& request, Task& task);

} // namespace shardscope
