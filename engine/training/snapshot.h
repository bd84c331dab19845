#pragma once

#include "engine/support/task.h"
#include "engine/training/engine.h"

namespace shardscope::training {

/// One rank's part of a checkpoint in DeepSpeed's format. Any thread may copy and write it.
class Snapshot {
public:
    /// Only notes where the values lie: nothing but buffers may change until copyValues() has returned.
    Snapshot(const ModelState& state, const Optimizer& optimizer, const Counters& counters,
             const ScriptState& script = {});
    /// Copies the values into host memory. Call it once, before write().
    void copyValues();

    /// Throws if this rank would write a NaN, or an infinity in what is trained. Call it after copyValues().
    void requireFinite(const RunConfig& config) const;

    /// The tag reads like "global_step100".
    const std::string& tag() const;
    /// Every rank writes its files into a hidden folder of the save folder.
    void write(const fs::path& folder, Task& task) const;

    /// All ranks write below this folder, which is removed when the checkpoint is published.
    static fs::path hiddenFolder(const fs::path& folder, const std::string& tag);
    /// Names the checkpoint, checks that it is whole, and points `latest` to it. One rank calls it once all are done.
    static void publish(const fs::path& folder, const std::string& tag, bool updatesLatest = true);
    /// One rank calls this instead of publish(). The checkpoint replaces `aside`, where no resume looks.
    static void setAside(const fs::path& folder, const std::string& tag, const fs::path& aside);
    /// Removes what killed writers have left. One rank calls it while none writes.
    static void discardUnpublished(const fs::path& folder);
    /// Removes the oldest checkpoints before `tag`, which is whole, until `keep` are left with it. One that cannot be
    /// removed is no reason to end the run.
    static void prune(const fs::path& folder, const std::string& tag, Index keep);

private:
    struct Content;
    std::shared_ptr<Content> m_content;
};

} // namespace shardscope::training
