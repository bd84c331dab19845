#include "tests/runs/run_fixtures.h"

#include "engine/runs/config_document.h"
#include "engine/runs/rank_reporter.h"

#include <csignal>

namespace shardscope::testing {

fs::path examplePath(std::string_view name) {
    return fs::path(SHARDSCOPE_SOURCE_DIR) / "resources/examples" / name;
}

Json tinyConfig(const std::vector<std::string>& assignments) {
    std::vector<Finding> findings;
    Json config = parseConfig(R"({
        "model": {"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 2, "n_inner": 16, "n_positions": 31,
                  "vocab_size": 256},
        "data": {"train": "corpus.txt", "sequence_length": 16, "validation_sequences": 6, "validation_interval": 0},
        "steps": 20, "train_batch_size": 6,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4, "warmup_type": "linear"}},
        "zero_optimization": {"stage": 2}})",
                              "test", examplePath(""), findings);
    for (const std::string& assignment : assignments)
        applyAssignment(config, assignment, examplePath(""));
    return config;
}

std::string writeTinyConfig(const fs::path& file, const std::vector<std::string>& assignments) {
    replaceFile(file, toText(tinyConfig(assignments), true));
    return file.string();
}

std::string textOf(const std::vector<Finding>& findings) {
    std::string text;
    for (const Finding& finding : findings)
        text += fmt::format("{} {}: {} {}\n", nameOf(finding.severity), finding.code, finding.message, finding.advice);
    return text;
}

void ScriptedRun::beginAttempt(const Json& config, int ranks, Index resumeStep) {
    attempt = {.number = attempt.number + 1,
               .ranks = ranks,
               .resumeStep = resumeStep,
               .started = secondsSinceEpoch(),
               .config = config};
    run.addAttempt(attempt);
}

void ScriptedRun::record(int rank, const std::vector<EventBody>& events) const {
    std::string lines;
    for (const EventBody& body : events)
        lines += formatEvent({attempt.number, secondsSinceEpoch(), body});
    appendBytes(rank, lines);
}

void ScriptedRun::appendBytes(int rank, std::string_view bytes) const {
    const FileHandle file = FileHandle::openToWrite(run.eventFile(attempt.number, rank));
    file.writeAt(file.stamp().size, bytes);
}

void ScriptedRun::recordSteps(Index first, Index last, const std::function<double(Index)>& loss) const {
    std::vector<EventBody> steps;
    for (Index step = first; step <= last; ++step)
        steps.emplace_back(StepEvent{
            .step = step, .loss = loss(step), .lr = 0.01, .seconds = 0.5, .compute = 0.4, .bytesSent = 1000 * step});
    record(0, steps);
}

void ScriptedRun::end(RunState state, Index step) const {
    for (int rank = 0; rank < attempt.ranks; ++rank)
        record(rank, {EndEvent{step, state}});
}

Json statusOfRun(const fs::path& run) {
    const Outcome outcome = runShardscope({"status", run, "--json"});
    return outcome.output.empty() ? Json(Json::Object{{"state", "absent"}, {"step", 0}}) : outcome.json();
}

bool waitFor(const std::function<bool()>& condition, int seconds) {
    for (const QDeadlineTimer deadline(1000LL * seconds); !deadline.hasExpired(); QTest::qWait(100))
        if (condition())
            return true;
    return false;
}

std::vector<ProcessId> livingProcessesOf(const fs::path& folder) {
    const RunFolder run(folder);
    if (run.attemptCount() == 0)
        return {};
    const Attempt attempt = run.lastAttempt();
    std::vector<ProcessId> processes;
    if (const std::optional<ProcessId> supervisor = run.supervisor(attempt.number)) {
        processes = descendantsOf(*supervisor);
        processes.push_back(*supervisor);
    }
    for (int rank = 0; rank < attempt.ranks; ++rank)
        if (const std::optional<Pulse> pulse = readPulse(run.pulseFile(attempt.number, rank)))
            processes.push_back(pulse->process);
    std::erase_if(processes, [](const ProcessId& process) { return livenessOf(process) != Liveness::Alive; });
    return processes;
}

RunGuard::~RunGuard() {
    for (const ProcessId& process : livingProcessesOf(m_run))
        signalProcess(process, SIGKILL);
}

} // namespace shardscope::testing
