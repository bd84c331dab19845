#include "engine/formats/open.h"
#include "engine/runs/folder/event_file.h"
#include "engine/runs/launch/checkpoint_copies.h"
#include "engine/runs/launch/script_run.h"
#include "engine/runs/launch/supervision.h"
#include "engine/runs/launchers/command_process.h"
#include "engine/runs/watch/history.h"
#include "engine/support/text.h"

#include <csignal>

namespace shardscope {
namespace {

using namespace std::chrono_literals;

/// The user has asked for this, by a request or a signal.
enum class Wish { None, Stop, Kill };

/// A full disk must not end the supervisor, which would take the user's training with it.
template <class Write>
void tryToWrite(Write write) try {
    write();
} catch (const std::runtime_error&) {
    return;
}

class ScriptSupervisor {
public:
    ScriptSupervisor(const RunFolder& run, const Attempt& attempt, std::optional<ProcessId> spared)
        : m_run(run), m_attempt(attempt), m_spared(std::move(spared)) {}

    /// What the command has left behind stays until this object is destroyed, so that its end is known at once.
    RunOutcome watch() {
        const std::optional<fs::path> resume = fittedCheckpoint();
        if (!resume || wish() != Wish::None)
            return {.state = RunState::Stopped, .message = "stopped on request, before the command started"};
        CommandProcess& command = m_command.emplace(m_run, m_attempt, *resume, m_spared);
        tryToWrite([&] { replaceFile(m_run.commandProcessFile(m_attempt.number), toText(toJson(command.id()))); });
        std::optional<ExitStatus> exit;
        while (!(exit = command.waitFor(100ms)))
            passOnWish();
        // A shell ends at once on SIGTERM, while the script below it may still be saving.
        while (m_terminated && wish() == Wish::Stop && command.signalAll(0) &&
               std::chrono::steady_clock::now() < *m_terminated + 10min)
            std::this_thread::sleep_for(100ms);
        return judge(*exit);
    }

    void endLeftovers() {
        if (!m_command || wish() == Wish::Kill || !m_command->signalAll(SIGTERM))
            return;
        for (int tries = 0; tries < 100 && m_command->signalAll(0); ++tries)
            std::this_thread::sleep_for(50ms);
    }

    /// Ranks that cannot agree or save withdraw a request to stop, but a signal stays.
    Wish wish() {
        m_killed = m_killed || SignalCatcher::interrupts() > 1 || m_run.takeRequest(m_attempt.number, RunRequest::Kill);
        if (SignalCatcher::lastSignal() != 0 && !std::exchange(m_signalled, true))
            tryToWrite([&] { requestStop(m_run, m_attempt.number); });
        return m_killed ? Wish::Kill : m_signalled || isStopping(m_run, m_attempt.number) ? Wish::Stop : Wish::None;
    }

private:
    /// Returns nothing if the user stops the run meanwhile.
    std::optional<fs::path> fittedCheckpoint() {
        const auto copyOf = [&](int attempt) { return m_run.attemptFolder(attempt) / "resharded"; };
        // A copy serves one attempt, and its source or a later checkpoint is still there.
        for (int earlier = 1; earlier < m_attempt.number && !m_attempt.resume.empty(); ++earlier)
            if (!m_attempt.resume.starts_with(copyOf(earlier).string()))
                tryToWrite([&] { fs::remove_all(copyOf(earlier)); });
        if (!fetchResumed(m_run, m_attempt))
            return std::nullopt;
        fs::path saved = m_run.checkpointToLoad(m_attempt);
        const std::optional<int> dp = degreeToReshapeTo(
            m_attempt, m_attempt.number > 1 ? std::optional(m_run.attempt(m_attempt.number - 1)) : std::nullopt);
        if (!dp)
            return saved;
        // A script may read the step from the folder's name.
        const fs::path folder = copyOf(m_attempt.number);
        const std::string name = fs::path(m_attempt.resume).filename();
        const fs::path copy = name.starts_with("checkpoint") || name.ends_with(".ckpt") ? folder / name : folder;
        fs::create_directories(copy.parent_path());
        const fs::path output = m_run.outputFile(m_attempt.number);
        ChildProcess reshape({.arguments = {executablePath(), "reshape", saved, copy, "--dp", std::to_string(*dp)},
                              .output = output,
                              .ownSession = true});
        std::optional<ExitStatus> exit;
        while (!(exit = reshape.waitFor(100ms)))
            if (wish() != Wish::None)
                reshape.signal(SIGTERM);
        if (wish() != Wish::None)
            return std::nullopt;
        if (!exit->succeeded())
            fail("cannot reshape {} for {}{}", m_attempt.resume, counted(m_attempt.ranks, "rank"),
                 lastWords(tailOfFile(output, 4000)));
        return listCheckpoints(copy).at(0);
    }

    void passOnWish() {
        if (wish() == Wish::Kill)
            m_command->signalAll(SIGKILL);
        if (wish() != Wish::Stop || m_terminated)
            return;
        // A watched script takes the request itself. Any other, and one that has declined, gets SIGTERM.
        const std::optional<Heartbeat> first = readHeartbeat(m_run.heartbeatFile(m_attempt.number, 0));
        const bool listens = first && first->phase != "end" && livenessOf(first->process) != Liveness::Gone;
        const bool asked = isStopping(m_run, m_attempt.number);
        const bool taken = !fs::exists(m_run.requestFile(m_attempt.number, RunRequest::Stop));
        if (asked ? !listens && !taken : m_signalled) {
            m_terminated = std::chrono::steady_clock::now();
            m_command->signalGroup(SIGTERM);
        }
    }

    RunOutcome judge(const ExitStatus& exit) {
        const Attempt attempt = m_run.attempt(m_attempt.number);
        const Heartbeats heartbeats = attempt.watched ? readHeartbeats(m_run, attempt) : Heartbeats();
        const std::optional<RunOutcome> reported =
            attempt.watched ? outcomeFromEvents(m_run, attempt, heartbeats) : std::nullopt;
        const bool rankFailed = reported && reported->state == RunState::Failed;
        RunOutcome outcome{.state = RunState::Stopped, .ranks = rankStatusOf(heartbeats)};
        if (wish() == Wish::Kill) {
            outcome.message = killedMessage;
        } else if (m_terminated || (wish() == Wish::Stop && SignalCatcher::lastSignal() == SIGTERM && !rankFailed &&
                                    !exit.succeeded())) {
            outcome.message = "stopped with SIGTERM, which saves only if the script sees to that";
        } else if (exit.succeeded() && !rankFailed) {
            outcome.state = reported ? reported->state : RunState::Finished;
            outcome.message = reported ? reported->message : "";
        } else {
            // The copier may still be writing the last lines.
            std::this_thread::sleep_for(50ms);
            const std::optional<RunOutcome> cause =
                rankFailed ? failureOfScript(m_run, attempt, heartbeats) : std::nullopt;
            outcome = cause.value_or(RunOutcome{.ranks = outcome.ranks});
            outcome.message = fmt::format("the command {}{}", exit.description(),
                                          cause ? ": " + cause->message
                                                : lastWords(tailOfOutput(m_run.outputFile(attempt.number), 16 << 10)));
        }
        outcome.exitStatus = exit.asInShell();
        return outcome;
    }

    const RunFolder& m_run;
    const Attempt& m_attempt;
    std::optional<ProcessId> m_spared;
    std::optional<CommandProcess> m_command;
    bool m_signalled = false;
    bool m_killed = false;
    std::optional<std::chrono::steady_clock::time_point> m_terminated;
};

} // namespace

RunOutcome superviseScript(const RunFolder& run, Attempt attempt) {
    const SignalCatcher catcher;
    std::jthread presence = announceSupervisor(run, attempt.number);
    const AlertCommand alertCommand(run, attempt.number, run.commandsOf(attempt.number));
    // Reading the samples as they come keeps their index current, so that a long run opens at once.
    const std::jthread indexer = repeatEvery(60s, [history = std::make_shared<RunHistory>(run.path())] {
        try {
            Task task;
            history->update(task);
        } catch (const std::exception&) {
            return; // Whoever opens the run is told of the fault.
        }
    });
    CheckpointCopier copier(run, attempt);
    for (;;) {
        RunOutcome outcome;
        const auto record = [&] { tryToWrite([&] { writeOutcome(run, attempt.number, outcome); }); };
        const bool hasRestart = attempt.script->restartsUsed < attempt.script->restarts;
        try {
            {
                ScriptSupervisor supervisor(run, attempt, alertCommand.process());
                outcome = supervisor.watch();
                outcome.restarts = hasRestart && outcome.state == RunState::Failed && supervisor.wish() == Wish::None;
                outcome.mayReturn = attempt.slurm && hasRestart && SignalCatcher::lastSignal() != 0 &&
                                    outcome.state != RunState::Finished;
                // Whoever waits for a stop may start the next run at once, and needs the GPUs free.
                if (outcome.state == RunState::Failed)
                    record();
                supervisor.endLeftovers();
                // A fault that comes back at once must not use up all restarts before it can pass.
                const int pause = outcome.restarts ? 10 << std::min(attempt.script->restartsUsed, 6) : 0;
                for (int tenths = 0; tenths < pause / 2 && supervisor.wish() == Wish::None; ++tenths)
                    std::this_thread::sleep_for(100ms);
                if (outcome.restarts && supervisor.wish() != Wish::None)
                    outcome = {.state = RunState::Stopped,
                               .message = "stopped on request, before it was started again"};
            }
            if (outcome.restarts) {
                attempt = addRestart(run, run.attempt(attempt.number));
                presence = announceSupervisor(run, attempt.number);
                continue;
            }
        } catch (const std::exception& error) {
            outcome.state = RunState::Failed;
            outcome.message =
                printable(error.what(), true) + (outcome.message.empty() ? "" : "\nBefore that, " + outcome.message);
            outcome.restarts = false;
        }
        copier.finish(outcome);
        record();
        return outcome;
    }
}

} // namespace shardscope
