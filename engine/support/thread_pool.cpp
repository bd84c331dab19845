#include "engine/support/thread_pool.h"

namespace shardscope {

ThreadPool::~ThreadPool() {
    const std::scoped_lock lock(m_mutex);
    m_stopping = true;
    m_posted.notify_all();
}

std::future<void> ThreadPool::post(std::function<void()> job) {
    const std::scoped_lock lock(m_mutex);
    std::future<void> done = m_jobs.emplace_back(std::move(job)).get_future();
    if (m_jobs.size() > m_idle && m_threads.size() < m_mostThreads)
        m_threads.emplace_back([this] { work(); });
    m_posted.notify_one();
    return done;
}

void ThreadPool::work() {
    for (std::unique_lock lock(m_mutex);; lock.lock()) {
        ++m_idle;
        m_posted.wait(lock, [this] { return m_stopping || !m_jobs.empty(); });
        --m_idle;
        if (m_stopping)
            return;
        std::packaged_task<void()> job = std::move(m_jobs.front());
        m_jobs.pop_front();
        lock.unlock();
        job();
    }
}

} // namespace shardscope
