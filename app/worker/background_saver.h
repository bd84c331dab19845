#pragma once

#include "engine/runs/rank_reporter.h"
#include "engine/training/snapshot.h"
#include "engine/training/stopwatch.h"

#include <future>

namespace shardscope::training {

/// Writes one checkpoint at a time while training goes on. Every rank makes the same calls.
class BackgroundSaver {
public:
    BackgroundSaver(const Engine& engine, fs::path folder, RankReporter& reporter);

    /// Finishes the last one first. The state is copied during the next forward and backward passes, which only read
    /// it.
    void start();
    /// Before anything changes the state.
    void awaitCopy();
    /// Whether this rank still writes. Throws if it has failed to.
    bool writing();
    /// Once no rank writes: rank 0 names the checkpoint and removes old ones.
    void publish();
    void finish();

private:
    void await();

    const Engine& m_engine;
    const fs::path m_folder;
    RankReporter& m_reporter;
    /// Of the checkpoint that is not yet published; empty if there is none.
    std::string m_tag;
    Index m_step = 0;
    Stopwatch m_stopwatch;
    double m_pauseSeconds = 0;
    std::atomic<bool> m_progressed = false;
    std::future<void> m_copied;
    std::future<void> m_work;
};

} // namespace shardscope::training
