#pragma once

#include "engine/support/arithmetic.h"

#include <atomic>
#include <functional>
#include <mutex>
#include <string>

namespace shardscope {

struct Progress {
    std::string phase;
    Index done = 0;
    /// The total is 0 while it is unknown. It counts bytes where the phase moves data.
    Index total = 0;
};

/// Progress and cancellation of one operation. Any thread may call any method.
class Task {
public:
    /// A working thread calls it at most every 50 ms and at each phase's start and end, never concurrently.
    using Observer = std::function<void(const Progress&)>;

    explicit Task(Observer observer = {}) : m_observer(std::move(observer)) {}

    /// A signal handler may call this.
    void cancel() { m_cancelled = true; }
    bool cancelled() const { return m_cancelled; }
    /// Throws Error::Kind::Cancelled after cancel().
    void checkCancelled() const;

    void begin(std::string phase, Index total = 0);
    /// Also checks for cancellation.
    void advance(Index amount);

private:
    Observer m_observer;
    std::atomic<bool> m_cancelled = false;
    std::mutex m_mutex;
    Progress m_progress;
    Index m_reportedAt = 0;
};

/// Counts the cores that this process may use, up to 16. Beyond that, storage is the limit.
int workerCount();

/// This many requests to a distant store are under way at once.
inline constexpr int distantRequests = 64;

/// Calls `work(item, worker)` for items 0 to count - 1, handed out in order to `workers` threads. The first exception
/// stops the rest and is rethrown.
void parallelFor(Index count, const std::function<void(Index item, int worker)>& work, int workers = workerCount());

} // namespace shardscope
