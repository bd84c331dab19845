#pragma once

#include "engine/runs/folder/rank_reporter.h"
#include "engine/training/collectives/stopwatch.h"
#include "engine/training/snapshot.h"

#include <future>

namespace shardscope::training {

/// Writes one checkpoint at a time while training goes on. Every rank makes the same calls. A checkpoint gets its name,
/// and displaces older ones, only if all its values are finite and it has been approved.
class BackgroundSaver {
public:
    /// A checkpoint that is never approved goes into `aside`.
    BackgroundSaver(const Engine& engine, fs::path folder, fs::path aside, RankReporter& reporter);

    /// Finishes the last save first. The state is copied during the next forward and backward passes, which only read
    /// it.
    void start();
    /// Call this before anything changes the state.
    void awaitCopy();
    /// Tells whether this rank is still writing. Throws if its write has failed.
    bool writing();
    /// Call this once a forward pass since start() has given a finite loss.
    void approve() { m_approved = true; }
    /// Rank 0 names an approved checkpoint and removes old ones. No rank may still be writing.
    void publish();
    /// Publishes the last checkpoint, or sets it aside.
    void finish();

private:
    void await();
    void setAside();

    const Engine& m_engine;
    const fs::path m_folder;
    const fs::path m_aside;
    RankReporter& m_reporter;
    /// The tag is empty unless a checkpoint waits to be published.
    std::string m_tag;
    Index m_step = 0;
    bool m_approved = false;
    Stopwatch m_stopwatch;
    double m_pauseSeconds = 0;
    std::atomic<bool> m_progressed = false;
    std::future<void> m_copied;
    std::future<void> m_work;
};

} // namespace shardscope::training
