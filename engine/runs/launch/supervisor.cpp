#include "engine/runs/folder/event_file.h"
#include "engine/runs/launch/checkpoint_copies.h"
#include "engine/runs/launch/preemption.h"
#include "engine/runs/launch/run_plan.h"
#include "engine/runs/launch/script_run.h"
#include "engine/runs/launch/supervision.h"
#include "engine/runs/launchers/mpirun.h"
#include "engine/runs/launchers/slurm.h"
#include "engine/runs/watch/status.h"
#include "engine/runs/watch/tensorboard.h"
#include "engine/support/text.h"

#include <algorithm>
#include <csignal>
#include <thread>

namespace shardscope {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

class Supervisor {
public:
    Supervisor(const RunFolder& run, const Attempt& attempt)
        : m_run(run), m_attempt(attempt), m_config(configOf(attempt)),
          m_watchdog(attempt.ranks, m_config.timeoutSeconds), m_events(run.eventFile(attempt.number, 0)),
          m_mpirun(guardingDaemons(prepareMpirun(run, attempt, m_config), run)) {}

    ~Supervisor() { endRanks(); }

    RunOutcome watch(const std::function<void()>& onTick) {
        if (!m_config.tensorboard.empty())
            m_tensorBoard.emplace(m_run.path() / m_config.tensorboard, m_attempt);
        // Each look reads a file of every rank.
        const std::chrono::milliseconds interval(std::max(100, 2 * m_attempt.ranks));
        for (auto last = Clock::now();;) {
            const std::optional<ExitStatus> exit = m_mpirun.waitFor(interval);
            m_heartbeats = readHeartbeats(m_run, m_attempt);
            mirrorEvents();
            if (onTick)
                onTick();
            if (exit)
                return judge(*exit);
            // Time that this process slept through, as in a suspended laptop, does not count against the ranks.
            const auto passed = std::min<Clock::duration>(Clock::now() - last, interval + 1s);
            last = Clock::now();
            if (std::optional<RunOutcome> outcome = look(std::chrono::duration<double>(passed).count()))
                return *outcome;
        }
    }

private:
    std::optional<RunOutcome> look(double seconds) {
        if (SignalCatcher::interrupts() > 1 || m_run.takeRequest(m_attempt.number, RunRequest::Kill))
            return RunOutcome{
                .state = RunState::Stopped, .message = std::string(killedMessage), .ranks = rankStatusOf(m_heartbeats)};
        if (SignalCatcher::lastSignal() != 0 && !std::exchange(m_askedToStop, true))
            requestStop(m_run, m_attempt.number);
        if (m_firstDead.empty())
            for (int rank = 0; const std::optional<Heartbeat>& heartbeat : m_heartbeats) {
                if (heartbeat && livenessOf(heartbeat->process) == Liveness::Gone &&
                    !endOf(m_run, m_attempt.number, rank))
                    m_firstDead.push_back(rank);
                ++rank;
            }
        std::optional<RunOutcome> stall = m_watchdog.observe(m_heartbeats, seconds);
        // The dead are silent too, and mpirun may hang while it clears up after them.
        if (stall && (!m_firstDead.empty() || outcomeFromEvents(m_run, m_attempt, m_heartbeats)))
            return judge(std::nullopt);
        return stall;
    }

    RunOutcome judge(const std::optional<ExitStatus>& exit) const {
        const std::string output = tailOfFile(m_run.outputFile(m_attempt.number), 64 << 10);
        const MpirunComplaint complaint = readComplaint(output);
        const std::optional<RunOutcome> reported = outcomeFromEvents(m_run, m_attempt, m_heartbeats);
        if (reported && reported->state != RunState::Failed)
            return *reported;
        if (!complaint.unreachableHost.empty()) {
            std::vector<int> unreachable;
            const auto shortName = [](const std::string& host) { return host.substr(0, host.find('.')); };
            for (const RankStatus& rank : rankStatusOf(m_heartbeats))
                if (shortName(rank.host) == shortName(complaint.unreachableHost))
                    unreachable.push_back(rank.rank);
            return blame(m_heartbeats, unreachable,
                         fmt::format("became unreachable: {} no longer answers", complaint.unreachableHost));
        }
        // Ranks whose peer dies may fail in turn, so one that was killed without a word comes first.
        if (const std::optional<int> rank = complaint.killedRank;
            rank && *rank < m_attempt.ranks && !endOf(m_run, m_attempt.number, *rank)) {
            const bool outOfMemory = complaint.signal.starts_with("9 ");
            return blame(
                m_heartbeats, {*rank},
                fmt::format("died: killed by signal {}{}", complaint.signal,
                            outOfMemory ? ", which is also how the kernel ends a process when memory runs out" : ""));
        }
        if (reported)
            return *reported;
        if (!m_firstDead.empty())
            return blame(m_heartbeats, m_firstDead, "died" + lastWords(output));
        return blame(m_heartbeats, {},
                     fmt::format("ended early: mpirun {}{}", exit ? exit->description() : "hung", lastWords(output)));
    }

    void mirrorEvents() {
        if (!m_tensorBoard)
            return;
        try {
            while (m_events.hasMore())
                m_tensorBoard->write(m_events.read());
        } catch (const Error& error) {
            fmt::print(stderr, "shardscope: no more TensorBoard scalars: {}\n", printable(error.what()));
            m_tensorBoard.reset();
        }
    }

    void endRanks() {
        std::vector<ProcessId> processes = descendantsOf(m_mpirun.id());
        for (const std::optional<Heartbeat>& heartbeat : readHeartbeats(m_run, m_attempt))
            if (heartbeat) {
                signalProcess(heartbeat->process, SIGKILL);
                processes.push_back(heartbeat->process);
            }
        // Only mpirun can reach the other hosts, and remove its shared memory.
        m_mpirun.signal(SIGINT);
        m_mpirun.waitFor(10s);
        for (const ProcessId& process : processes)
            for (int tries = 0; tries < 100 && signalProcess(process, SIGKILL); ++tries)
                std::this_thread::sleep_for(20ms);
    }

    const RunFolder& m_run;
    const Attempt& m_attempt;
    RunConfig m_config;
    Watchdog m_watchdog;
    EventTail m_events;
    std::optional<TensorBoardWriter> m_tensorBoard;
    ChildProcess m_mpirun;
    Heartbeats m_heartbeats;
    std::vector<int> m_firstDead;
    bool m_askedToStop = false;
};

Attempt addRequeuedAttempt(const RunFolder& run, const Attempt& last) {
    RunSpec spec = specToResume(run.path(), last);
    spec.until = last.until;
    const Attempt attempt = addAttempt(spec, planRun(spec));
    recordSlurmJob(run, attempt.number, slurmJobOf(run, last.number));
    return attempt;
}

} // namespace

RunOutcome supervise(const RunFolder& run, const Attempt& attempt, const std::function<void()>& onTick) {
    if (attempt.script)
        return superviseScript(run, attempt);
    const SignalCatcher catcher;
    const std::jthread presence = announceSupervisor(run, attempt.number);
    const AlertCommand alertCommand(run, attempt.number, run.commandsOf(attempt.number));
    RunOutcome outcome;
    CheckpointCopier copier(run, attempt);
    try {
        outcome = fetchResumed(run, attempt) ? Supervisor(run, attempt).watch(onTick)
                                             : RunOutcome{.state = RunState::Stopped,
                                                          .message = "stopped on request, before the ranks started"};
    } catch (const std::exception& error) {
        outcome = {.state = RunState::Failed, .message = printable(error.what())};
    }
    // Slurm signals a Slurm job before it requeues it, at the time limit or to make room for another.
    outcome.mayReturn = attempt.slurm && wasSignalled(run, attempt.number) && outcome.state != RunState::Finished;
    copier.finish(outcome);
    writeOutcome(run, attempt.number, outcome);
    return outcome;
}

RunOutcome superviseDetached(const RunFolder& run) {
    Attempt attempt = run.lastAttempt();
    if (run.supervisor(attempt.number) || fs::exists(run.outcomeFile(attempt.number))) {
        const char* job = std::getenv("SLURM_JOB_ID");
        if (job == nullptr || slurmJobOf(run, attempt.number).id != job)
            refuse("attempt {} of {} has been started before", attempt.number, run.path().string());
        if (!fs::exists(run.outcomeFile(attempt.number)))
            writeOutcome(
                run, attempt.number,
                {.state = RunState::Failed, .message = "the Slurm job was ended and requeued", .mayReturn = true});
        if (attempt.script && attempt.script->restartsUsed >= attempt.script->restarts)
            return {.message = "Slurm has requeued the run, which has no restart left"};
        attempt = attempt.script ? addRestart(run, attempt) : addRequeuedAttempt(run, attempt);
    }
    RunOutcome outcome = supervise(run, attempt);
    if (attempt.slurm && SignalCatcher::lastSignal() == SIGUSR1 && outcome.state == RunState::Stopped &&
        (attempt.script ? outcome.mayReturn : statusOf(run).step != attempt.until))
        requeueSlurmJob(slurmJobOf(run, attempt.number));
    return outcome;
}

} // namespace shardscope
