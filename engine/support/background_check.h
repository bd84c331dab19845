#pragma once

#include "engine/support/task.h"

#include <future>

namespace shardscope {

/// Runs a check, which fails by throwing, beside the work that depends on it. Destroying it cancels the check.
class BackgroundCheck {
public:
    explicit BackgroundCheck(std::function<void(Task&)> check)
        : m_end(std::async(std::launch::async, std::move(check), std::ref(m_task))) {}
    BackgroundCheck(const BackgroundCheck&) = delete;
    BackgroundCheck& operator=(const BackgroundCheck&) = delete;
    ~BackgroundCheck() { m_task.cancel(); }

    /// Throws what the check has thrown, if it has ended. Any thread may call this.
    void poll() const {
        if (m_end.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
            m_end.get();
    }

    /// Waits for the end of the check, unless `task` is cancelled, and throws what it has thrown.
    void finish(const Task& task) const {
        while (m_end.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready)
            task.checkCancelled();
        m_end.get();
    }

private:
    Task m_task;
    /// Its destructor waits for the thread.
    std::shared_future<void> m_end;
};

} // namespace shardscope
