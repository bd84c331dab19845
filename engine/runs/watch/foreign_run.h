#pragma once

#include "engine/runs/watch/checkpoint_watch.h"
#include "engine/runs/watch/series.h"
#include "engine/support/task.h"

#include <map>

namespace shardscope {

/// DeepSpeed, Megatron and the Trainer give their checkpoints such names.
bool isNamedAsCheckpoint(std::string_view name);

/// The folder of a DeepSpeed, Megatron or Trainer run: its TensorBoard scalars or trainer_state.json, and its
/// checkpoints. update() reads only what is new.
class ForeignRun {
public:
    /// With `tailBytes`, only so much of the end of each file is read.
    explicit ForeignRun(fs::path folder, std::optional<Index> tailBytes = {})
        : m_folder(std::move(folder)), m_tailBytes(tailBytes) {}

    static bool hasScalars(const fs::path& folder);

    /// Refuses a folder that has neither scalars nor checkpoints.
    void update(Task& task);
    /// Leaves the checkpoints alone, and returns those that it has come across.
    std::vector<fs::path> updateScalars(Task& task);
    RunReport report(const StepWindow& window, const WantedTags& tags) const;

private:
    struct EventFile {
        Index offset = 0;
        bool lost = false;
    };

    void readEventFile(const fs::path& path, EventFile& file, Task& task);
    void readTrainerState(const fs::path& path);
    void say(Severity severity, std::string message);
    /// Gives each series the name that it has in our own runs, where there is one.
    std::vector<std::pair<std::string, const Series*>> shownSeries() const;
    bool countsSamples() const;

    fs::path m_folder;
    std::optional<Index> m_tailBytes;
    /// These are the seconds from the first loss to each later one.
    Series m_seconds;
    std::optional<double> m_firstTime;
    std::map<fs::path, EventFile> m_eventFiles;
    std::optional<FileStamp> m_trainerState;
    std::map<std::string, Series> m_series;
    CheckpointWatch m_checkpoints;
    std::vector<LogLine> m_log;
    Json m_settings = Json::Object();
    Index m_steps = 0;
    /// The time counts seconds since 1970.
    double m_lastWritten = 0;
};

} // namespace shardscope
