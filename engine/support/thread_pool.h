#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <thread>
#include <vector>

namespace shardscope {

/// Runs jobs that mostly wait, in the order in which they come. It starts threads as it needs them.
class ThreadPool {
public:
    explicit ThreadPool(int mostThreads) : m_mostThreads(mostThreads) {}
    /// Waits for the jobs that have started, and drops the others.
    ~ThreadPool();

    std::future<void> post(std::function<void()> job);

private:
    void work();

    std::size_t m_mostThreads;
    std::mutex m_mutex;
    std::condition_variable m_posted;
    std::deque<std::packaged_task<void()>> m_jobs;
    std::size_t m_idle = 0;
    bool m_stopping = false;
    std::vector<std::jthread> m_threads;
};

} // namespace shardscope
