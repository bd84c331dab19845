#include "engine/training/collectives/device_monitor.h"

#include "engine/support/error.h"

namespace shardscope::training {

using namespace std::chrono_literals;

DeviceMonitor::DeviceMonitor(Library library, Seconds timeout, Seconds grace)
    : m_library(std::move(library)), m_timeout(timeout), m_grace(grace), m_thread(&DeviceMonitor::watch, this) {}

DeviceMonitor::~DeviceMonitor() {
    {
        const std::lock_guard lock(m_mutex);
        m_done = true;
    }
    m_wake.notify_one();
    m_thread.join();
}

void DeviceMonitor::call(std::string_view name, const std::function<Finished()>& enter) {
    {
        const std::lock_guard lock(m_mutex);
        m_lastCall = {std::string(name), nullptr, Clock::now()};
    }
    const std::lock_guard inLibrary(m_libraryMutex);
    check();
    if (Finished finished = enter())
        m_queue.push_back({std::string(name), std::move(finished), Clock::now()});
}

void DeviceMonitor::check() {
    const std::lock_guard lock(m_mutex);
    if (m_failure.empty())
        return;
    m_done = true;
    fail("{}", m_failure);
}

void DeviceMonitor::requireInTime(const Work& work) const {
    if (Clock::now() - work.since > m_timeout)
        fail("{} did not finish in {:g} s: another rank has stalled or died, or the network is down", work.name,
             m_timeout.count());
}

void DeviceMonitor::inspect(bool inLibrary) {
    if (!inLibrary) {
        const std::lock_guard lock(m_mutex);
        return requireInTime(m_lastCall);
    }
    m_library.poll();
    while (!m_queue.empty() && m_queue.front().finished()) {
        m_queue.pop_front();
        // Its time starts when it is its turn.
        if (!m_queue.empty())
            m_queue.front().since = Clock::now();
    }
    if (!m_queue.empty())
        requireInTime(m_queue.front());
}

void DeviceMonitor::watch() {
    const auto doneWithin = [this](Seconds time) {
        std::unique_lock lock(m_mutex);
        return m_wake.wait_for(lock, time, [this] { return m_done; });
    };
    while (!doneWithin(50ms)) {
        std::unique_lock inLibrary(m_libraryMutex, std::try_to_lock);
        try {
            inspect(inLibrary.owns_lock());
            continue;
        } catch (const std::exception& error) {
            const std::lock_guard lock(m_mutex);
            m_failure = error.what();
        }
        if (inLibrary) {
            m_library.abort();
            inLibrary.unlock();
        }
        if (!doneWithin(m_grace))
            m_library.giveUp(m_failure);
        return;
    }
}

} // namespace shardscope::training
