#pragma once

#include "engine/support/task.h"

#include <memory>

namespace shardscope {

struct CheckpointRef;
struct Layout;

/// Keeps the last few layouts, so that the window's many requests read the headers once. Threads share one.
class CheckpointCache {
public:
    CheckpointCache();
    ~CheckpointCache();
    /// Opens the checkpoint again if its files have changed.
    std::shared_ptr<const Layout> open(const CheckpointRef& checkpoint, Task& task);

private:
    struct Entries;
    std::unique_ptr<Entries> m_entries;
};

/// What an operation works with. Each operation is a function `Request::Reply handle(const Request&, Context&)`.
struct Context {
    Task& task;
    CheckpointCache& checkpoints;
    std::shared_ptr<const Layout> open(const CheckpointRef& checkpoint) const {
        return checkpoints.open(checkpoint, task);
    }
};

} // namespace shardscope
