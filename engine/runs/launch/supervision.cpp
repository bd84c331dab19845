#include "engine/runs/launch/supervision.h"

#include "engine/runs/watch/history.h"
#include "engine/runs/watch/status.h"
#include "engine/support/text.h"

#include <atomic>
#include <csignal>
#include <set>

namespace shardscope {
namespace {

using namespace std::chrono_literals;

constexpr std::array caughtSignals{SIGINT, SIGTERM, SIGHUP, SIGUSR1};
constexpr const char* alertCommandVariable = "SHARDSCOPE_ALERT_COMMAND";
std::atomic<int> lastCaught = 0;
std::atomic<int> interruptCount = 0;

/// The alert's text is in the environment, so that no name in it is ever read by the shell.
void runAlertCommand(const RunFolder& run, const Alert& alert) try {
    ChildProcess child({.arguments = {"sh", "-c", environmentValue(alertCommandVariable)},
                        .environment = {{"SHARDSCOPE_RUN", run.path()},
                                        {"SHARDSCOPE_ALERT", printable(alert.message.substr(0, 16 << 10), true)},
                                        {"SHARDSCOPE_ALERT_CODE", alert.code},
                                        {"SHARDSCOPE_ALERT_STEP", std::to_string(alert.step)},
                                        {"SHARDSCOPE_ALERT_LAYER", printable(alert.layer)}}});
    child.waitFor(20s);
    child.release();
} catch (const Error& error) {
    fmt::print(stderr, "shardscope: the command for alerts failed: {}\n", printable(error.what()));
}

} // namespace

SignalCatcher::SignalCatcher() {
    lastCaught = interruptCount = 0;
    for (std::size_t at = 0; at < caughtSignals.size(); ++at) {
        m_previous[at] = std::signal(caughtSignals[at], [](int caught) {
            lastCaught = caught;
            interruptCount += caught == SIGINT ? 1 : 0;
        });
        // A hang-up that was ignored, as under nohup, stays ignored.
        if (m_previous[at] == SIG_IGN && caughtSignals[at] == SIGHUP)
            std::signal(SIGHUP, SIG_IGN);
    }
}

SignalCatcher::~SignalCatcher() {
    for (std::size_t at = 0; at < caughtSignals.size(); ++at)
        std::signal(caughtSignals[at], m_previous[at]);
}

int SignalCatcher::lastSignal() {
    return lastCaught;
}

int SignalCatcher::interrupts() {
    return interruptCount;
}

std::jthread announceSupervisor(const RunFolder& run, int attempt) {
    const fs::path file = run.supervisorFile(attempt);
    replaceFile(file, toText(toJson(currentProcess())) + '\n');
    return repeatEvery(5s, [file] {
        std::error_code ignored;
        fs::last_write_time(file, fs::file_time_type::clock::now(), ignored);
    });
}

std::string lastWords(const std::string& output) {
    std::vector<std::string> lines = split(output, '\n');
    // Launchers frame their messages with rules.
    std::erase_if(lines, [](const std::string& line) { return line.find_first_not_of("-= \r") == std::string::npos; });
    lines.erase(lines.begin(), lines.end() - std::min<Index>(std::ssize(lines), 12));
    return lines.empty() ? "" : "; the output ends with:\n  " + join(lines, "\n  ");
}

AlertCommand::AlertCommand(const RunFolder& run, int attempt, const AttemptCommands& commands) {
    // Unlike its arguments, the environment of a process is hidden from other users.
    if (!commands.onAlert.empty())
        m_process = startDetached({.arguments = {executablePath(), "on-alert", run.path()},
                                   .environment = {{alertCommandVariable, commands.onAlert}},
                                   .output = run.attemptFolder(attempt) / "alerts.log",
                                   .folder = commands.folder});
}

AlertCommand::~AlertCommand() {
    for (int tries = 0; m_process && tries < 1200 && livenessOf(*m_process) == Liveness::Alive; ++tries)
        std::this_thread::sleep_for(25ms);
}

void followAlerts(const RunFolder& run) {
    // Slurm tells all processes to end, and the failure that follows is worth an alert.
    std::signal(SIGTERM, SIG_IGN);
    const int first = run.lastAttempt().number;
    std::set<std::tuple<int, std::string, Index, std::string>> sent;
    Task task;
    for (bool running = true; running;) {
        const auto start = std::chrono::steady_clock::now();
        RunStatus status = fullStatusOf(run.path(), task, true);
        const auto took = std::chrono::steady_clock::now() - start;
        running = status.state == RunState::Running && status.activity != "queued";
        for (int attempt = first; attempt < status.attempt; ++attempt)
            if (const auto outcome = readOutcome(run, attempt); outcome && outcome->state == RunState::Failed)
                status.alerts.push_back({{.code = "failed", .message = outcome->message}, status.step, {}, attempt});
        if (status.state == RunState::Failed || status.activity == "restarting")
            status.alerts.push_back({{.code = "failed", .message = status.message}, status.step, {}, status.attempt});
        for (const Alert& alert : status.alerts) {
            // A short stall is usually a save or an evaluation. A damaged checkpoint outlasts its attempt.
            const bool urgent = alert.code != stallCode || alert.severity == Severity::Error;
            if (alert.attempt >= first && urgent &&
                sent.emplace(alert.file.empty() ? alert.attempt : 0, alert.code,
                             alert.code == "failed" ? 0 : alert.step, alert.layer)
                    .second)
                runAlertCommand(run, alert);
        }
        if (running)
            std::this_thread::sleep_for(std::clamp<std::chrono::nanoseconds>(20 * took, 500ms, 10s));
    }
}

} // namespace shardscope
