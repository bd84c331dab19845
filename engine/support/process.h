#pragma once

#include "engine/support/fields.h"
#include "engine/support/file.h"

#include <chrono>
#include <functional>
#include <thread>

namespace shardscope {

/// Names a process for good: a number alone may be given to another one later, or mean one on another machine.
struct ProcessId {
    std::string host;
    int pid = 0;
    /// This counts the clock ticks from boot to the process's start.
    Index started = 0;
    SHARDSCOPE_FIELDS(host, pid, started)
    bool operator==(const ProcessId&) const = default;
};

/// Unknown is for a process on another host.
SHARDSCOPE_ENUM(Liveness, Alive, Gone, Unknown);

std::string hostName();
ProcessId currentProcess();
/// Names the process that has this number here and now.
ProcessId identifyProcess(int pid);
/// A zombie is gone.
Liveness livenessOf(const ProcessId& process);
/// Sends nothing and returns false, unless that very process is alive on this host.
bool signalProcess(const ProcessId& process, int signal);
/// Lists its living children, their children, and so on.
std::vector<ProcessId> descendantsOf(const ProcessId& process);

/// A variable that is not set is empty.
std::string environmentValue(const char* name);

/// Calls `action` after each interval, until the returned thread is destroyed.
std::jthread repeatEvery(std::chrono::milliseconds interval, std::function<void()> action);

/// Finds an executable file on PATH.
std::optional<fs::path> findProgram(std::string_view name);
/// Finds one of our programs beside the running one, or else on PATH.
std::optional<fs::path> findSiblingProgram(std::string_view name);

/// No shell takes part. Only the three standard streams are inherited.
struct ProcessOptions {
    /// The first is the program: a path, or a name to look up on PATH.
    std::vector<std::string> arguments;
    /// These variables are added to our own.
    std::vector<std::pair<std::string, std::string>> environment;
    /// Both output streams are appended to this file. If it is empty they are ours.
    fs::path output;
    /// A session of its own puts the child out of reach of the terminal's Ctrl-C and hang-up.
    bool ownSession = false;
    fs::path input = "/dev/null";
    /// The child starts in this folder, or in ours.
    fs::path folder;
    /// The child starts with SIGTERM blocked.
    bool survivesTermination = false;
};

struct ExitStatus {
    int code = 0;
    /// This is 0 unless a signal killed the process.
    int signal = 0;
    bool succeeded() const { return code == 0 && signal == 0; }
    int asInShell() const { return signal != 0 ? 128 + signal : code; }
    /// Returns a text such as "exited with status 3" or "was killed by signal 9 (Killed)".
    std::string description() const;
};

/// A child that does not outlive this object, unless it is released.
class ChildProcess {
public:
    /// Refuses, with the reason, a program that cannot be started.
    explicit ChildProcess(const ProcessOptions& options);
    ChildProcess(const ChildProcess&) = delete;
    ChildProcess& operator=(const ChildProcess&) = delete;
    ~ChildProcess();

    const ProcessId& id() const { return m_id; }
    ExitStatus wait();
    /// Returns nothing if the child still runs after `timeout`.
    std::optional<ExitStatus> waitFor(std::chrono::milliseconds timeout);
    void signal(int number) const;
    /// Lets it run on. It leaves no zombie.
    void release();

private:
    std::optional<ExitStatus> collect(int flags);

    ProcessId m_id;
    std::optional<ExitStatus> m_status;
};

/// Starts a process in a session of its own, which outlives this one. Without `output`, its output is dropped.
ProcessId startDetached(ProcessOptions options);

/// Replaces this process by the program that the first word gives, as a path or a name on PATH.
[[noreturn]] void becomeProgram(std::vector<std::string> words);

struct CapturedOutput {
    /// There is no status if the program was killed for taking too long.
    std::optional<ExitStatus> status;
    /// The text has both output streams.
    std::string text;

    bool succeeded() const { return status && status->succeeded(); }
};

CapturedOutput runAndCapture(ProcessOptions options, std::chrono::milliseconds timeout);

} // namespace shardscope
