#include "engine/runs/watch/status.h"

#include "engine/runs/config/config_reader.h"
#include "engine/runs/config/prediction.h"
#include "engine/runs/folder/event_file.h"
#include "engine/runs/launchers/slurm.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

#include <algorithm>
#include <csignal>
#include <thread>

namespace shardscope {
namespace {

using namespace std::chrono_literals;

constexpr Index anyStep = std::numeric_limits<Index>::max();

fs::path stoppingMark(const RunFolder& run, int attempt) {
    return run.attemptFolder(attempt) / "stopping";
}

fs::path declinedFile(const RunFolder& run, int attempt) {
    return run.attemptFolder(attempt) / "declined";
}

/// A process on another host shows that it lives by writing to its file.
bool seemsAlive(const ProcessId& process, const fs::path& file) {
    const Liveness liveness = livenessOf(process);
    return liveness == Liveness::Alive ||
           (liveness == Liveness::Unknown && fs::file_time_type::clock::now() - fs::last_write_time(file) < 3min);
}

/// Returns the newest record that no later attempt has gone back on.
template <class Body>
std::optional<Body> newest(const RunFolder& run, const Attempt& last) {
    Index maxStep = anyStep;
    for (int number = last.number; number > 0 && maxStep > 0; --number) {
        if (std::optional<Body> found = findLast<Body>(run.eventFile(number, 0), maxStep))
            return found;
        maxStep = std::min(maxStep, run.attempt(number).resumeStep);
    }
    return std::nullopt;
}

void readProgress(const RunFolder& run, const Attempt& attempt, RunStatus& status) {
    status.step = attempt.resumeStep;
    if (const auto step = newest<StepEvent>(run, attempt)) {
        status.step = attempt.watched ? step->step : std::max(status.step, step->step);
        status.loss = step->loss;
        status.bytesSent = step->bytesSent;
    }
    double seconds = 0;
    double steps = 0;
    for (const Event& event : parseEvents(tailOfFile(run.eventFile(attempt.number, 0), 16 << 10)).events)
        if (const auto* step = std::get_if<StepEvent>(&event.body)) {
            seconds += step->seconds;
            ++steps;
        }
    if (steps > 0)
        status.secondsPerStep = seconds / steps;
}

std::optional<QueueEntry> queueEntryOf(const RunStatus& status) {
    return status.slurmJob.empty() ? std::nullopt : askQueue(slurmJobOf(RunFolder(status.path), status.attempt));
}

void markQueued(RunStatus& status, const std::optional<QueueEntry>& entry) {
    status.state = RunState::Running;
    status.activity = "queued";
    status.message = !entry                    ? "Slurm cannot be asked from here"
                     : entry->reason == "None" ? ""
                                               : "Slurm gives the reason " + entry->reason;
}

bool supervisorLives(const RunFolder& run, int attempt) {
    const std::optional<ProcessId> supervisor = run.supervisor(attempt);
    return supervisor && seemsAlive(*supervisor, run.supervisorFile(attempt));
}

/// Returns nothing while the attempt runs, and then `status` says what it is doing.
std::optional<RunOutcome> judgeOpenAttempt(const RunFolder& run, const Attempt& attempt, RunStatus& status) {
    const Heartbeats heartbeats = readHeartbeats(run, attempt);
    status.rankStatus = rankStatusOf(heartbeats);
    status.activity = attempt.script && !attempt.watched ? "running"
                      : status.step > attempt.resumeStep ? "training"
                                                         : "starting";
    const std::optional<ProcessId> supervisor = run.supervisor(attempt.number);
    const std::optional<ProcessId> command = run.commandProcess(attempt.number);
    const bool supervised =
        supervisorLives(run, attempt.number) || (command && livenessOf(*command) == Liveness::Alive);
    if (attempt.watched) {
        std::optional<RunOutcome> failure = failureOfScript(run, attempt, heartbeats);
        if (failure && !supervised)
            return failure;
        // The command decides what follows, as its launcher may start the ranks again.
        if (failure && std::ranges::any_of(heartbeats, [](const auto& each) {
                return each && livenessOf(each->process) == Liveness::Gone;
            })) {
            status.message = failure->message;
            status.rankStatus = failure->ranks;
        } else {
            describeStall(run, attempt, heartbeats, status);
        }
    }
    if (isStopping(run, attempt.number))
        status.activity = "stopping";
    if (supervised)
        return std::nullopt;
    for (int rank = 0; rank < attempt.ranks; ++rank)
        if (const auto& heartbeat = heartbeats[static_cast<std::size_t>(rank)];
            heartbeat && !(attempt.script && heartbeat->phase == "end") &&
            seemsAlive(heartbeat->process, run.heartbeatFile(attempt.number, rank)))
            return std::nullopt;
    if (std::optional<RunOutcome> outcome = outcomeFromEvents(run, attempt, heartbeats))
        return outcome;
    // A script may call `watch` on some of its ranks only.
    if (const std::optional<Event> end = attempt.watched ? endOf(run, attempt.number, 0) : std::nullopt) {
        const auto& last = std::get<EndEvent>(end->body);
        return RunOutcome{.state = last.state, .message = last.message, .ranks = status.rankStatus};
    }
    if (supervisor || std::ranges::any_of(heartbeats, &std::optional<Heartbeat>::has_value)) {
        RunOutcome outcome =
            blame(heartbeats, {}, "has vanished, as when its machine restarts or all its processes are killed");
        outcome.mayReturn = attempt.slurm.has_value();
        return outcome;
    }
    if (!status.slurmJob.empty()) {
        if (const std::optional<QueueEntry> entry = queueEntryOf(status); !entry || !entry->state.empty()) {
            markQueued(status, entry);
            return std::nullopt;
        }
        return RunOutcome{.message = fmt::format("Slurm job {} ended before the run started. {}", status.slurmJob,
                                                 trimmed(tailOfFile(run.path() / "slurm.log", 1000)))};
    }
    if (secondsSinceEpoch() - attempt.started < 150)
        return std::nullopt;
    return RunOutcome{.message = "the run never started. " + tailOfFile(run.outputFile(attempt.number), 1000)};
}

/// Kills a run whose supervisor cannot do it.
void killDirectly(const RunFolder& run, const Attempt& attempt) {
    const Heartbeats heartbeats = readHeartbeats(run, attempt);
    const std::optional<ProcessId> command = run.commandProcess(attempt.number);
    std::vector<ProcessId> processes = command ? descendantsOf(*command) : std::vector<ProcessId>();
    if (command)
        processes.insert(processes.begin(), *command);
    for (const std::optional<Heartbeat>& heartbeat : heartbeats)
        if (heartbeat)
            processes.push_back(heartbeat->process);
    if (!processes.empty() && livenessOf(processes.front()) == Liveness::Unknown)
        refuse("nothing supervises the run, so it can only be killed on its host {}", processes.front().host);
    for (const ProcessId& process : processes)
        signalProcess(process, SIGKILL);
    writeOutcome(
        run, attempt.number,
        {.state = RunState::Stopped, .message = std::string(killedMessage), .ranks = rankStatusOf(heartbeats)});
}

void ask(const RunFolder& run, const RunStatus& status, RunRequest action) {
    const std::optional<ProcessId> supervisor = run.supervisor(status.attempt);
    const bool alone = supervisor ? livenessOf(*supervisor) == Liveness::Gone : status.script && status.command.empty();
    std::error_code ignored;
    fs::remove(declinedFile(run, status.attempt), ignored);
    if (status.activity == "queued") {
        if (action == RunRequest::Save)
            refuse("the run is still in Slurm's queue, and has nothing new to save");
        cancelSlurmJob(slurmJobOf(run, status.attempt));
        writeOutcome(run, status.attempt, {.state = RunState::Stopped, .message = "cancelled in Slurm's queue"});
    } else if (action == RunRequest::Save && status.script && (!status.watched || status.activity == "restarting")) {
        refuse("only a script that has called shardscope.watch can be asked to save");
    } else if (action == RunRequest::Stop && status.script && !status.watched && alone) {
        refuse("the run has lost its supervisor, and its script is not watched; `stop --force` kills it");
    } else if (action == RunRequest::Stop) {
        requestStop(run, status.attempt);
    } else if (action == RunRequest::Kill && alone) {
        killDirectly(run, run.attempt(status.attempt));
    } else {
        run.request(status.attempt, action);
    }
}

bool hasSaved(const RunFolder& run, const RunStatus& before, double since) {
    // Each rank of a script tells of its own part, at the step of rank 0's.
    Index step = before.step;
    for (int rank = 0; rank < (before.script ? before.ranks : 1); ++rank) {
        const std::optional<Event> saved =
            findLastEvent(run.eventFile(before.attempt, rank), CheckpointEvent::type, anyStep, EventTail::blockBytes);
        if (!saved || std::get<CheckpointEvent>(saved->body).step < step || (rank == 0 && saved->time <= since))
            return false;
        step = std::get<CheckpointEvent>(saved->body).step;
    }
    return !fs::exists(run.requestFile(before.attempt, RunRequest::Save));
}

} // namespace

std::optional<RunOutcome> readOutcome(const RunFolder& run, int attempt) {
    const fs::path file = run.outcomeFile(attempt);
    if (!fs::exists(file))
        return std::nullopt;
    return fromJson<RunOutcome>(readJson(file));
}

void writeOutcome(const RunFolder& run, int attempt, const RunOutcome& outcome) {
    replaceFile(run.outcomeFile(attempt), toText(toJson(outcome), true) + '\n');
}

Heartbeats readHeartbeats(const RunFolder& run, const Attempt& attempt) {
    Heartbeats heartbeats;
    for (int rank = 0; rank < attempt.ranks; ++rank)
        heartbeats.push_back(readHeartbeat(run.heartbeatFile(attempt.number, rank)));
    return heartbeats;
}

std::vector<RankStatus> rankStatusOf(const Heartbeats& heartbeats) {
    std::vector<RankStatus> ranks;
    for (const std::optional<Heartbeat>& heartbeat : heartbeats) {
        const auto rank = static_cast<int>(ranks.size());
        ranks.push_back(heartbeat ? RankStatus{rank, heartbeat->process.host, heartbeat->process.pid, heartbeat->step,
                                               heartbeat->phase, heartbeat->collective, heartbeat->collectives,
                                               heartbeat->inCollective}
                                  : RankStatus{rank});
    }
    return ranks;
}

std::optional<Event> endOf(const RunFolder& run, int attempt, int rank) {
    return findLastEvent(run.eventFile(attempt, rank), EndEvent::type, anyStep, 256 << 10);
}

std::optional<RunOutcome> outcomeFromEvents(const RunFolder& run, const Attempt& attempt,
                                            const Heartbeats& heartbeats) {
    std::optional<RunOutcome> failure;
    double failedAt = 0;
    std::vector<EndEvent> ends;
    for (int rank = 0; rank < attempt.ranks; ++rank) {
        const std::optional<Event> event = endOf(run, attempt.number, rank);
        if (!event)
            continue;
        const EndEvent& end = ends.emplace_back(std::get<EndEvent>(event->body));
        if (end.state == RunState::Failed && (!failure || event->time < failedAt)) {
            failure = blame(heartbeats, {rank}, "failed: " + end.message);
            failedAt = event->time;
        }
    }
    if (failure || std::ssize(ends) < attempt.ranks)
        return failure;
    return RunOutcome{.state = ends[0].state, .message = ends[0].message, .ranks = rankStatusOf(heartbeats)};
}

RunStatus briefStatusOf(const RunFolder& run) {
    const Attempt attempt = run.lastAttempt();
    const RunConfig config = checkConfig(attempt.config, attempt.ranks, attempt.device).config;
    const WatchedScript told = attempt.watched.value_or(WatchedScript());
    RunStatus status{.path = run.path().string(),
                     .description = !attempt.script ? describe(config) : told.description,
                     .steps = !attempt.script ? config.steps : told.steps,
                     .attempt = attempt.number,
                     .ranks = attempt.ranks,
                     .device = attempt.device,
                     .slurmJob = slurmJobOf(run, attempt.number).id};
    if (attempt.script) {
        status.script = true;
        status.watched = attempt.watched.has_value();
        status.command = attempt.script->command;
        status.restarts = attempt.script->restartsUsed;
        status.ranks = status.watched || attempt.script->knowsRanks ? attempt.ranks : 0;
    }
    std::optional<RunOutcome> outcome = readOutcome(run, attempt.number);
    readProgress(run, attempt, status);
    if (!outcome && (outcome = judgeOpenAttempt(run, attempt, status))) {
        // It may have ended just now, and then its supervisor knows better.
        outcome = readOutcome(run, attempt.number).value_or(*outcome);
        readProgress(run, attempt, status);
    }
    if (status.script && !status.watched)
        status.rankStatus.clear();
    const CopyStatus copies = attempt.copyTo.empty() ? CopyStatus() : run.copyStatus();
    status.copy = copies.newest;
    if (!copies.problem.empty())
        status.alerts.push_back({{.code = "copy_failed", .message = copies.problem}, status.step, {}, status.attempt});
    if (!outcome)
        return status;
    status.alerts.clear();
    status.exitStatus = outcome->exitStatus;
    status.state = outcome->state;
    status.activity.clear();
    status.message = std::move(outcome->message);
    status.rankStatus = std::move(outcome->ranks);
    // The next attempt may have begun since this one was read.
    if (outcome->restarts && (supervisorLives(run, attempt.number) || run.attemptCount() > attempt.number)) {
        status.state = RunState::Running;
        status.activity = "restarting";
    }
    if (outcome->mayReturn)
        if (const std::optional<QueueEntry> entry = queueEntryOf(status); entry && !entry->state.empty())
            markQueued(status, entry);
    return status;
}

RunStatus statusOf(const RunFolder& run) {
    RunStatus status = briefStatusOf(run);
    const Attempt attempt = run.attempt(status.attempt);
    if (const auto validation = newest<ValidationEvent>(run, attempt))
        status.valLoss = validation->loss;
    if (const auto saved = newest<CheckpointEvent>(run, attempt);
        saved && !saved->tag.empty() && fs::exists(run.checkpoints() / saved->tag))
        status.checkpoint = (run.checkpoints() / saved->tag).string();
    return status;
}

void requestStop(const RunFolder& run, int attempt) {
    // The supervisor takes a mark without a request for a request that the script has taken.
    run.request(attempt, RunRequest::Stop);
    FileHandle::openToWrite(stoppingMark(run, attempt)).close();
}

bool isStopping(const RunFolder& run, int attempt) {
    return fs::exists(stoppingMark(run, attempt));
}

RunStatus steer(const RunFolder& run, RunRequest action, bool wait, Task& task) {
    RunStatus before = statusOf(run);
    if (before.state != RunState::Running) {
        if (action == RunRequest::Save)
            refuse("the run has {}, and has nothing new to save", nameOf(before.state));
        return before;
    }
    const std::optional<Event> earlier =
        findLastEvent(run.eventFile(before.attempt, 0), CheckpointEvent::type, anyStep, EventTail::blockBytes);
    ask(run, before, action);
    task.begin(action == RunRequest::Save ? "Waiting for the checkpoint" : "Waiting for the run to stop");
    for (;; std::this_thread::sleep_for(100ms)) {
        task.checkCancelled();
        const RunStatus status = briefStatusOf(run);
        const bool saved =
            action == RunRequest::Save && hasSaved(run, before, before.script && earlier ? earlier->time : 0);
        if (const fs::path declined = declinedFile(run, before.attempt); wait && fs::exists(declined))
            fail("{}", readText(declined, 1 << 16));
        if (wait && status.attempt != before.attempt && before.script) {
            if (action == RunRequest::Save)
                fail("the script failed before it saved, and has been started again");
            ask(run, before = status, action);
        }
        if (wait && status.state == RunState::Failed)
            failInLines(split(status.message, '\n'));
        if (!wait || status.state != RunState::Running || saved)
            return statusOf(run);
    }
}

} // namespace shardscope
