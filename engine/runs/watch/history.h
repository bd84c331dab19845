#pragma once

#include "engine/messages/runs.h"
#include "engine/runs/folder/event_file.h"
#include "engine/runs/folder/run_folder.h"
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

/// All that a run's event files say, without the steps that a resume went back on. update() reads only what is new.
class RunHistory {
public:
    /// The files of later ranks are read only near their ends.
    static constexpr int detailedRanks = 8;

    explicit RunHistory(const fs::path& folder) : m_run(folder) {}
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
    /// A series that nothing has reported is empty.
    const Series& seriesOf(std::string_view name) const;
    /// Returns the last lines, with the findings before launch and what is wrong with the files.
    std::vector<LogLine> log() const;

private:
    void beginAttempt(int number);
    void readAttempt(Task& task);
    void addLine(LogLine line);
    void add(int rank, const Event& event);
    void addStep(const StepEvent& step);
    void addCompression(int rank, const CompressionEvent& event);

    RunFolder m_run;
    Attempt m_attempt{.number = 0};
    RunConfig m_config;
    Prediction m_prediction;
    std::vector<EventTail> m_tails;
    std::deque<LogLine> m_log;
};

// A process keeps the histories of the last few runs that it was asked about, so that it reads each event once.

/// The folder is one of our runs, or another trainer's.
RunReport reportOnRun(const fs::path& folder, const StepWindow& window, Task& task);
CompressionReport reportOnCompression(const CompressionRequest& request, Task& task);

} // namespace shardscope
