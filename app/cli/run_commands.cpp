#include "app/cli/commands.h"
#include "app/cli/request.h"
#include "engine/service/run_operations.h"
#include "engine/support/text.h"

namespace shardscope::cli {
namespace {

struct RunArguments {
    std::string run;
    bool json = false;
    bool noWait = false;
    bool force = false;
};

void printRanks(const std::vector<RankStatus>& ranks) {
    constexpr int mostInnocents = 32;
    Rows rows{{"rank", "host", "pid", "step", "phase", "last collective", ""}};
    for (const RankStatus& rank : ranks) {
        const std::string collective =
            rank.collectives == 0
                ? "none"
                : fmt::format("{} {} (no. {})", rank.inCollective ? "in" : "after", rank.collective, rank.collectives);
        if (rank.blamed || rank.rank < mostInnocents)
            rows.push_back({std::to_string(rank.rank), rank.host, std::to_string(rank.pid), std::to_string(rank.step),
                            rank.phase.empty() ? "not started" : rank.phase, collective,
                            rank.blamed ? "<- cause" : ""});
    }
    printTable(rows, "rlrrlll");
    if (const Index hidden = std::ssize(ranks) + 1 - std::ssize(rows); hidden > 0)
        printLine(fmt::format("and {} more, which --json lists", hidden));
}

int report(const RunStatus& status, bool json) {
    json ? printJson(toJson(status)) : printStatus(status);
    return status.state == RunState::Failed ? 1 : 0;
}

Option runOption(RunArguments& arguments) {
    return {"RUN", &arguments.run, "The run's folder"};
}

Option noWaitOption(RunArguments& arguments) {
    return {"--no-wait", &arguments.noWait, "Return once it is asked for"};
}

} // namespace

void printStatus(const RunStatus& status) {
    const bool running = status.state == RunState::Running;
    Rows rows{{"Run", status.path}};
    const auto add = [&](const char* name, bool known, std::string value) {
        if (known)
            rows.push_back({name, std::move(value)});
    };
    const std::string state = nameOf(status.state) + (running ? " (" + status.activity + ")" : "");
    const std::string reason = status.message.substr(0, status.message.find('\n'));
    add("State", true, reason.empty() ? state : reason.starts_with(state) ? reason : state + ": " + reason);
    add("Training", !status.foreign,
        fmt::format("{}, on {} ({})", status.description, counted(status.ranks, "rank"), nameOf(status.device)));
    add("Slurm job", !status.slurmJob.empty(), status.slurmJob);
    add(status.countsSamples ? "Samples" : "Step", true,
        formatCount(status.step) + (status.steps > 0 ? " of " + formatCount(status.steps) : ""));
    add("Loss", status.loss.has_value(), fmt::format("{:.4f}", status.loss.value_or(0)));
    add("Validation loss", status.valLoss.has_value(), fmt::format("{:.4f}", status.valLoss.value_or(0)));
    add("Step time", status.secondsPerStep.has_value(),
        fmt::format("{:.1f} ms", 1000 * status.secondsPerStep.value_or(0)));
    add("Sent by a rank", !status.foreign, formatBytes(status.bytesSent));
    add("Checkpoint", !status.checkpoint.empty(), status.checkpoint);
    printTable(rows, "ll");
    if (!status.rankStatus.empty() && (status.state == RunState::Failed || (running && status.step > 0))) {
        printLine();
        printRanks(status.rankStatus);
    }
}

Command statusCommand() {
    const auto arguments = std::make_shared<RunArguments>();
    return {"status", "Say how a run is doing", {runOption(*arguments), jsonOption(arguments->json)}, [arguments] {
                return report(perform(RunStatusRequest{arguments->run}), arguments->json);
            }};
}

Command saveCommand() {
    const auto arguments = std::make_shared<RunArguments>();
    return {"save",
            "Make a run save a checkpoint now, and print its path",
            {runOption(*arguments), noWaitOption(*arguments), jsonOption(arguments->json)},
            [arguments] {
                const RunStatus status = perform(SteerRunRequest{arguments->run, RunRequest::Save, !arguments->noWait});
                if (arguments->json)
                    printJson(toJson(status));
                else if (!arguments->noWait)
                    printLine(status.checkpoint);
                return 0;
            }};
}

Command stopCommand() {
    const auto arguments = std::make_shared<RunArguments>();
    return {"stop",
            "Make a run save and stop",
            {runOption(*arguments),
             {"--force", &arguments->force, "Kill its ranks without saving"},
             noWaitOption(*arguments),
             jsonOption(arguments->json)},
            [arguments] {
                const RunRequest action = arguments->force ? RunRequest::Kill : RunRequest::Stop;
                return report(perform(SteerRunRequest{arguments->run, action, !arguments->noWait}), arguments->json);
            }};
}

} // namespace shardscope::cli
