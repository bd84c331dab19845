#pragma once

#include "engine/messages/runs.h"
#include "engine/support/file.h"
#include "engine/support/task.h"

#include <map>

namespace shardscope {

/// Returns when any of a checkpoint's files was last written, in seconds since 1970. Writing over a folder's files
/// does not change the folder's own time.
double savedAt(const fs::path& checkpoint);

/// Verifies the checkpoints of another trainer as they appear, by their headers and a sample of their weights.
class CheckpointWatch {
public:
    struct Verdict {
        RunCheckpoint checkpoint;
        std::optional<Index> samples;
        /// Its files were last written at this time, in seconds since 1970.
        double written = 0;
    };

    /// Looks again only at what has changed, and forgets what is not listed.
    void update(const std::vector<fs::path>& checkpoints, Task& task);

    /// The lowest step comes first.
    std::vector<Verdict> verdicts() const;
    /// Each new verdict has a line.
    const std::vector<LogLine>& log() const { return m_log; }

private:
    struct Watched {
        Verdict verdict;
        /// This hashes the names and times that its files had when it was verified.
        std::size_t fingerprint = 0;
        /// This hashes only those of the folder and its largest file, of which any new save changes one.
        std::size_t glance = 0;
        fs::path largest;
    };

    void verify(const fs::path& path, Watched& watched, Task& task);

    std::map<fs::path, Watched> m_watched;
    std::vector<LogLine> m_log;
};

} // namespace shardscope
