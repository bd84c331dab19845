#pragma once

#include "engine/training/snapshot.h"

#include <future>

namespace shardscope::training {

/// Writes a script's checkpoint while it trains on. A script may end or fail at any moment, after which no collective
/// is safe. So the ranks tell rank 0 through files that they are done.
class ScriptSaver {
public:
    /// Every rank calls this. `onWhole` is called on rank 0, from another thread, once the checkpoint has its name.
    void start(const Engine& engine, const fs::path& folder, const ScriptState& script, std::function<void()> onWhole);
    /// Call this before anything changes the state. Throws if the write has failed by now.
    void awaitCopy();
    /// Waits for this rank's part, which on rank 0 ends with the naming. Throws if it has failed.
    void await();

private:
    std::future<void> m_copied;
    std::future<void> m_work;
};

} // namespace shardscope::training
