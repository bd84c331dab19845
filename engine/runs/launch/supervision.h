#pragma once

// The supervisors of our own ranks and of the user's command share these parts.

#include "engine/runs/folder/run_folder.h"

#include <array>

namespace shardscope {

/// While one exists, SIGINT, SIGTERM, SIGHUP and SIGUSR1 are only noted.
class SignalCatcher {
public:
    SignalCatcher();
    SignalCatcher(const SignalCatcher&) = delete;
    SignalCatcher& operator=(const SignalCatcher&) = delete;
    ~SignalCatcher();

    /// Returns 0 if there was none.
    static int lastSignal();
    static int interrupts();

private:
    std::array<void (*)(int), 4> m_previous{};
};

/// Names this process as the attempt's supervisor. Other hosts see that it lives until the thread is destroyed.
std::jthread announceSupervisor(const RunFolder& run, int attempt);

/// Returns "; the output ends with:" and the last lines that say something, or nothing if there are none.
std::string lastWords(const std::string& output);

/// Has the command for alerts run, if there is one. A process of its own does that, so that a slow command or
/// a long history never holds up the supervisor.
class AlertCommand {
public:
    AlertCommand(const RunFolder& run, int attempt, const AttemptCommands& commands);
    AlertCommand(const AlertCommand&) = delete;
    AlertCommand& operator=(const AlertCommand&) = delete;
    /// Waits a while for the last alerts, as Slurm ends all processes with the supervisor.
    ~AlertCommand();

    std::optional<ProcessId> process() const { return m_process; }
    void letGo() { m_process.reset(); }

private:
    std::optional<ProcessId> m_process;
};

/// Runs the command for each new alert and failure, until the run has ended. This is the hidden command `on-alert`.
void followAlerts(const RunFolder& run);

} // namespace shardscope
