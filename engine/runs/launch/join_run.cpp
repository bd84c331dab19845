#include "engine/analysis/doctor/layers.h"
#include "engine/runs/launch/script_run.h"
#include "engine/runs/launch/supervision.h"

namespace shardscope {
namespace {

/// The ranks of one launch call `watch` at about the same time, but some may first load a checkpoint.
constexpr double longestJoining = 3600;

/// An attempt waits for a rank if it has no trace of it, and none of its other ranks is known to be gone.
bool waitsFor(const RunFolder& run, const Attempt& attempt, const JoinRunRequest& request) {
    if (!attempt.script->command.empty() || attempt.ranks != request.script.ranks ||
        secondsSinceEpoch() - attempt.started > longestJoining || fs::exists(run.outcomeFile(attempt.number)) ||
        fs::exists(run.heartbeatFile(attempt.number, request.rank)))
        return false;
    const int other = request.rank == 0 ? attempt.ranks - 1 : 0;
    const std::optional<Heartbeat> heartbeat = readHeartbeat(run.heartbeatFile(attempt.number, other));
    return !heartbeat || livenessOf(heartbeat->process) != Liveness::Gone;
}

/// The ranks of a script that something else has launched meet in the folder: the first adds the attempt.
int findOrAddAttempt(const RunFolder& run, const JoinRunRequest& request) {
    for (int tries = 0;; ++tries) {
        const int count = run.attemptCount();
        if (count > 0) {
            const Attempt last = run.attempt(count);
            if (!last.script)
                refuse("{} holds a run of `shardscope train`", run.path().string());
            if (waitsFor(run, last, request))
                return count;
            const std::optional<Heartbeat> twin = readHeartbeat(run.heartbeatFile(count, request.rank));
            if (twin && twin->phase != "end" && livenessOf(twin->process) == Liveness::Alive)
                refuse("process {} is still writing rank {} of {}", twin->process.pid, request.rank,
                       run.path().string());
        }
        try {
            run.addAttempt({.number = count + 1,
                            .ranks = request.script.ranks,
                            .started = secondsSinceEpoch(),
                            .script = ScriptAttempt{.knowsRanks = true}});
            return count + 1;
        } catch (const Error&) {
            if (tries == 3)
                throw;
        }
    }
}

} // namespace

JoinRunReply joinRun(const JoinRunRequest& request) {
    if (request.script.ranks > maxRanks || request.rank < 0 || request.rank >= request.script.ranks)
        refuse("there is no rank {} of {}", request.rank, request.script.ranks);
    const RunFolder run(request.run);
    const int number = request.attempt ? *request.attempt : findOrAddAttempt(run, request);
    const Attempt attempt = run.attempt(number);
    if (!attempt.script)
        refuse("{} holds a run of `shardscope train`", run.path().string());
    const ProcessId process = identifyProcess(request.pid);
    replaceFile(run.heartbeatFile(number, request.rank), toText(toJson(Heartbeat{.process = process})));
    if (request.rank == 0) {
        replaceFile(run.watchedFile(number), toText(toJson(request.script), true) + '\n');
        if (run.commandsOf(number).onAlert.empty())
            AlertCommand(run, number, {.onAlert = request.onAlert}).letGo();
    }
    const bool choosesFolder = attempt.script->checkpoints.empty() && !request.script.checkpoints.empty();
    JoinRunReply reply{.attempt = number,
                       .folder = run.attemptFolder(number),
                       .checkpoints = choosesFolder ? request.script.checkpoints : run.checkpointsOf(attempt).string(),
                       .resumeStep = attempt.resumeStep,
                       .host = process.host,
                       .processStarted = process.started};
    for (const std::string& tensor : request.tensors)
        reply.layers.emplace_back(layerOf(tensor));
    return reply;
}

} // namespace shardscope
