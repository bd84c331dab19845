#include "engine/support/task.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

namespace shardscope {

void Task::checkCancelled() const {
    if (m_cancelled)
        throw Error(Error::Kind::Cancelled, "cancelled");
}

void Task::begin(std::string phase, Index total) {
    checkCancelled();
    const std::scoped_lock lock(m_mutex);
    m_progress = {std::move(phase), 0, total};
    if (m_observer)
        m_observer(m_progress);
}

void Task::advance(Index amount) {
    checkCancelled();
    if (!m_observer)
        return;
    using namespace std::chrono;
    const Index now = duration_cast<milliseconds>(steady_clock::now().time_since_epoch()).count();
    const std::scoped_lock lock(m_mutex);
    m_progress.done += amount;
    if (now - m_reportedAt >= 50 || (amount > 0 && m_progress.done == m_progress.total)) {
        m_reportedAt = now;
        m_observer(m_progress);
    }
}

int workerCount() {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? std::clamp(CPU_COUNT(&cores), 1, 16) : 16;
}

void parallelFor(Index count, const std::function<void(Index, int)>& work, int workers) {
    std::atomic<Index> next = 0;
    std::exception_ptr failure;
    std::once_flag failed;
    const auto run = [&](int worker) {
        try {
            for (Index item = next++; item < count; item = next++)
                work(item, worker);
        } catch (...) {
            std::call_once(failed, [&] { failure = std::current_exception(); });
            next = count;
        }
    };
    {
        std::vector<std::jthread> threads;
        for (int worker = 1; worker < std::min<Index>(workers, count); ++worker)
            threads.emplace_back(run, worker);
        run(0);
    }
    if (failure)
        std::rethrow_exception(failure);
}

} // namespace shardscope
