#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

namespace shardscope::training {

/// Watches collectives that run on a device, where the host does not see them fail or hang. After a failure it aborts
/// them, which wakes whoever waits for the device with spoiled results; check() throws from before that moment on.
class DeviceMonitor {
public:
    using Seconds = std::chrono::duration<double>;
    using Finished = std::function<bool()>;

    /// They run on the monitor's thread. The first two never overlap a call(), as NCCL requires.
    struct Library {
        /// Throws an asynchronous error.
        std::function<void()> poll;
        std::function<void()> abort;
        /// Ends the process, when the training thread is stuck where no exception can reach it.
        std::function<void(const std::string&)> giveUp;
    };

    /// After a failure, the training thread has `grace` to come to a check().
    DeviceMonitor(Library library, Seconds timeout, Seconds grace);
    ~DeviceMonitor();

    /// Lets `enter` call the library. If it returns a test, that is watched until it holds; tests come true in order.
    void call(std::string_view name, const std::function<Finished()>& enter);
    void check();

private:
    using Clock = std::chrono::steady_clock;

    struct Work {
        std::string name;
        Finished finished;
        Clock::time_point since;
    };

    void watch();
    void inspect(bool inLibrary);
    void requireInTime(const Work& work) const;

    const Library m_library;
    const Seconds m_timeout;
    const Seconds m_grace;

    /// A thread holds this while it is in the library. It guards the queue too.
    std::mutex m_libraryMutex;
    std::deque<Work> m_queue;

    /// This guards the members below.
    std::mutex m_mutex;
    std::condition_variable m_wake;
    Work m_lastCall;
    std::string m_failure;
    /// The failure has been thrown, or the monitor is closing.
    bool m_done = false;
    std::thread m_thread;
};

} // namespace shardscope::training
