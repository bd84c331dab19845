#include "app/cli/commands.h"
#include "app/cli/request.h"
#include "engine/service/run_operations.h"
#include "engine/support/text.h"

#include <set>

namespace shardscope::cli {
namespace {

struct RunArguments {
    std::string run;
    bool json = false;
    bool noWait = false;
    bool force = false;
    std::optional<int> rank;
    std::optional<int> attempt;
    std::optional<Index> step;
};

void printRanks(const std::vector<RankStatus>& ranks) {
    constexpr int mostInnocents = 32;
    Rows rows{{"rank", "host", "pid", "step", "phase", "last collective", ""}};
    for (const RankStatus& rank : ranks) {
        const std::string collective =
            rank.collective.empty() && rank.collectives > 0 ? fmt::format("no. {}", rank.collectives)
            : rank.collectives == 0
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

/// Ranks that stand at one place have one stack, so each is printed once.
void printStacks(const std::vector<RankStatus>& ranks) {
    const bool anyBlamed = std::ranges::any_of(ranks, &RankStatus::blamed);
    std::set<std::string> printed;
    for (const RankStatus& rank : ranks)
        if ((rank.blamed || !anyBlamed) && !rank.stack.empty() && printed.size() < 4 &&
            printed.insert(rank.stack).second) {
            printLine(fmt::format("\nThe Python stack of rank {}, with the innermost call last:", rank.rank));
            for (const std::string& line : split(rank.stack.substr(0, rank.stack.size() - 1), '\n'))
                printLine(line);
        }
}

void printAlerts(const std::vector<Alert>& alerts) {
    constexpr std::size_t most = 10;
    if (alerts.empty())
        return;
    printLine(alerts.size() > most
                  ? fmt::format("\nThe last {} of {} alerts, all of which --json lists:", most, alerts.size())
                  : "\nAlerts:");
    printFindings({alerts.end() - static_cast<Index>(std::min(most, alerts.size())), alerts.end()});
}

void printLayers(const RunLayersReply& reply) {
    const auto number = [](std::optional<double> value) { return value ? fmt::format("{:.4g}", *value) : "-"; };
    Rows rows{{"layer", "elements", "|weight|", "|gradient|", "|update|", "exp_avg min", "max", "exp_avg_sq min", "max",
               "non-finite"}};
    for (const LayerSample& layer : reply.layers)
        rows.push_back({layer.layer, formatCount(layer.elements), number(layer.weightNorm), number(layer.gradientNorm),
                        number(layer.updateNorm), number(layer.expAvgMin), number(layer.expAvgMax),
                        number(layer.expAvgSqMin), number(layer.expAvgSqMax),
                        formatCount(layer.nonFiniteWeights + layer.nonFiniteGradients + layer.nonFiniteMoments)});
    printLine(fmt::format("Step {}", formatCount(*reply.step)));
    printTable(rows, "lrrrrrrrrr");
    if (!reply.incomplete.empty())
        printLine(fmt::format("Left out, as the ranks' shards do not add up: {}", joinFirst(reply.incomplete)));
}

void printRuns(const RunsReply& reply) {
    const auto number = [](std::optional<double> value) { return value ? fmt::format("{:.4f}", *value) : ""; };
    Rows rows{{"run", "state", "step", "loss", "validation"}};
    rows[0].insert(rows[0].end(), reply.keys.begin(), reply.keys.end());
    for (const auto& [name, status, values, error] : reply.runs) {
        std::vector<std::string>& row =
            rows.emplace_back(std::vector{name, error.empty() ? nameOf(status.state) : "unreadable"});
        if (!error.empty())
            continue;
        row.insert(row.end(), {formatCount(status.step), number(status.loss), number(status.valLoss)});
        for (const Json& value : values)
            row.push_back(value.isNull() ? "" : value.isString() ? value.string() : toText(value));
    }
    printTable(rows, "llrrr" + std::string(reply.keys.size(), 'l'));
    for (const RunRow& run : reply.runs)
        if (!run.error.empty())
            printNotice(run.name + ": " + run.error);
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
    const std::string state =
        nameOf(status.state) + (running && status.activity != "running" ? " (" + status.activity + ")" : "");
    const std::string reason = status.message.substr(0, status.message.find('\n'));
    add("State", true, reason.empty() ? state : reason.starts_with(state) ? reason : state + ": " + reason);
    add("Command", !status.command.empty(), status.command);
    add("Exit status", status.exitStatus.has_value(), std::to_string(status.exitStatus.value_or(0)));
    add("Restarts", status.restarts > 0, std::to_string(status.restarts));
    add("Training", !status.foreign && (!status.script || status.watched),
        fmt::format("{}, on {} ({})", status.description, counted(status.ranks, "rank"), nameOf(status.device)));
    add("Slurm job", !status.slurmJob.empty(), status.slurmJob);
    add(status.countsSamples ? "Samples" : "Step", !status.script || status.watched || status.step > 0,
        formatCount(status.step) + (status.steps > 0 ? " of " + formatCount(status.steps) : ""));
    add("Loss", status.loss.has_value(), fmt::format("{:.4f}", status.loss.value_or(0)));
    add("Validation loss", status.valLoss.has_value(), fmt::format("{:.4f}", status.valLoss.value_or(0)));
    add("Step time", status.secondsPerStep.has_value(),
        fmt::format("{:.1f} ms", 1000 * status.secondsPerStep.value_or(0)));
    add("Sent by a rank", !status.foreign && !status.script, formatBytes(status.bytesSent));
    add("Checkpoint", !status.checkpoint.empty(), status.checkpoint);
    add("Copy", !status.copy.empty(), status.copy);
    printTable(rows, "ll");
    if (!status.rankStatus.empty() &&
        (status.state == RunState::Failed || (running && (status.step > 0 || status.activity == "stalled")))) {
        printLine();
        printRanks(status.rankStatus);
        printStacks(status.rankStatus);
    }
    printAlerts(status.alerts);
}

Command statusCommand() {
    const auto arguments = std::make_shared<RunArguments>();
    return {"status",
            "Say how a run is doing",
            {runOption(*arguments), jsonOption(arguments->json), hostOption()},
            [arguments] { return report(perform(RunStatusRequest{arguments->run}), arguments->json); }};
}

Command runsCommand() {
    const auto arguments = std::make_shared<RunArguments>();
    return {
        "runs",
        "List the runs in a folder, with the settings in which they differ",
        {{"FOLDER", &arguments->run, "A folder with runs in or below it"}, jsonOption(arguments->json), hostOption()},
        [arguments] {
            const RunsReply reply = perform(RunsRequest{arguments->run});
            arguments->json ? printJson(toJson(reply)) : printRuns(reply);
            return 0;
        }};
}

Command logsCommand() {
    const auto arguments = std::make_shared<RunArguments>();
    return {"logs",
            "Print the end of what a run's command or one of its ranks has printed",
            {runOption(*arguments),
             {"--rank", &arguments->rank, "Only this rank's output"},
             {"--attempt", &arguments->attempt, "An earlier attempt's output, counted from 1"},
             jsonOption(arguments->json),
             hostOption()},
            [arguments] {
                const RunLogReply log = perform(RunLogRequest{arguments->run, arguments->rank, arguments->attempt});
                if (arguments->json)
                    printJson(toJson(log));
                else
                    fmt::print("{}", printable(log.text, true));
                return 0;
            }};
}

Command layersCommand() {
    const auto arguments = std::make_shared<RunArguments>();
    return {"layers",
            "Show the norms and moments of each layer of a watched script",
            {runOption(*arguments),
             {"--step", &arguments->step, "The last sample up to this step, in place of the newest", "STEP"},
             jsonOption(arguments->json),
             hostOption()},
            [arguments] {
                const RunLayersReply reply = perform(RunLayersRequest{arguments->run, arguments->step});
                if (!reply.step)
                    refuse("the run has no sample of its layers{}; a script takes them once it calls shardscope.watch",
                           arguments->step ? " up to that step" : "");
                arguments->json ? printJson(toJson(reply)) : printLayers(reply);
                return 0;
            }};
}

Command saveCommand() {
    const auto arguments = std::make_shared<RunArguments>();
    return {"save",
            "Make a run save a checkpoint now, and print its path",
            {runOption(*arguments), noWaitOption(*arguments), jsonOption(arguments->json), hostOption()},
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
             jsonOption(arguments->json),
             hostOption()},
            [arguments] {
                const RunRequest action = arguments->force ? RunRequest::Kill : RunRequest::Stop;
                return report(perform(SteerRunRequest{arguments->run, action, !arguments->noWait}), arguments->json);
            }};
}

} // namespace shardscope::cli
