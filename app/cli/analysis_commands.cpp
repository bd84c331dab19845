#include "app/cli/commands.h"
#include "app/cli/request.h"
#include "engine/analysis/verify/verify.h"
#include "engine/service/analysis_operations.h"
#include "engine/support/text.h"
#include "engine/support/topology_text.h"

#include <unistd.h>

namespace shardscope::cli {
namespace {

/// A table shows this many rows unless --all is given.
constexpr std::size_t mostRows = 20;

template <class Request>
struct Arguments {
    Request request;
    bool json = false;
    bool all = false;
};

std::string figure(std::optional<double> value) {
    return value ? fmt::format("{:.3g}", *value) : "-";
}

std::string labelOf(const std::string& path, std::optional<Index> step) {
    return step ? fmt::format("{} (step {})", path, *step) : path;
}

std::string countFindings(const std::vector<Finding>& findings) {
    std::vector<std::string> counts;
    for (const Severity severity : {Severity::Error, Severity::Warning, Severity::Note})
        if (const Index count = std::ranges::count(findings, severity, &Finding::severity); count > 0)
            counts.push_back(counted(count, nameOf(severity)));
    return counts.empty() ? "no findings" : join(counts, ", ");
}

void printLimited(Rows rows, std::string_view alignment, bool all, std::size_t most = mostRows) {
    const std::size_t hidden = all || rows.size() <= most + 2 ? 0 : rows.size() - most - 1;
    rows.resize(rows.size() - hidden);
    printTable(rows, alignment);
    if (hidden > 0)
        printLine(fmt::format("... and {} more (--all lists them)", formatCount(static_cast<Index>(hidden))));
}

void print(const VerifyReply& reply) {
    if (!reply.format.empty())
        printLine(fmt::format("{}: {}, {}; {} in {}", labelOf(reply.path, reply.step), reply.format,
                              describeTopology(reply.topology), counted(reply.tensorCount, "tensor"),
                              counted(reply.fileCount, "file")));
    printFindings(reply.findings);
    if (reply.deep)
        printLine(fmt::format("Read {}, checked {}, compared the replicas of {} and looked for NaN and Inf.",
                              formatBytes(reply.bytesRead), counted(reply.checksumsChecked, "CRC"),
                              counted(reply.replicasCompared, "tensor")));
    printLine("Not examined:");
    for (const std::string& item : reply.unexamined)
        printLine("  " + item);
    printLine(fmt::format("{}: {}.", reply.whole ? "Whole" : "NOT WHOLE", countFindings(reply.findings)));
    if (!reply.resume)
        return;
    const Resumption verdict = reply.resume->verdict;
    printLine(fmt::format("That run {}: {}.",
                          verdict == Resumption::AsIs           ? "resumes as is"
                          : verdict == Resumption::AfterReshape ? "resumes after a reshape"
                                                                : "cannot resume",
                          reply.resume->reason));
    if (!reply.resume->command.empty())
        printLine("  " + reply.resume->command);
    for (const std::string& note : reply.resume->notes)
        printLine("  " + note);
}

void print(const LatestReply& reply, const LatestRequest& request) {
    if (request.all) {
        Rows rows{{"checkpoint", "step", "size", request.deep ? "verdict" : "verdict by headers and a sample"}};
        for (const CheckpointVerdict& verdict : reply.checkpoints)
            rows.push_back({verdict.path, verdict.step ? std::to_string(*verdict.step) : "-",
                            formatBytes(verdict.storedBytes),
                            verdict.path == reply.path ? "whole, the latest"
                            : verdict.reason.empty()   ? "whole"
                                                       : verdict.reason});
        printTable(rows, "lrrl");
    } else if (!reply.path.empty()) {
        // A script needs the path's own bytes, so it cannot be given an escaped one.
        if (::isatty(STDOUT_FILENO))
            printLine(reply.path);
        else if (printable(reply.path) == validUtf8(reply.path))
            fmt::print("{}\n", reply.path);
        else
            refuse("the latest checkpoint is {}, and its path has a control character; rename it, or use --json",
                   reply.path);
    }
}

void explain(const LatestReply& reply, const LatestRequest& request) {
    for (const CheckpointVerdict& verdict : reply.checkpoints)
        if (!verdict.reason.empty() && !request.all)
            printNotice(fmt::format("passed over {}: {}", verdict.path, verdict.reason));
    for (const CheckpointVerdict& verdict : reply.checkpoints)
        for (const Finding& finding : verdict.findings)
            if (verdict.path == reply.path && finding.severity == Severity::Warning)
                printNotice(fmt::format("warning: {} [{}]", finding.message, finding.code));
    for (const std::string& note : reply.notes)
        printNotice(note);
    if (reply.path.empty())
        printNotice(fmt::format("{} holds no {}checkpoint", request.folder, reply.checkpoints.empty() ? "" : "whole "));
}

std::string textOf(const Json& setting) {
    return setting == Json("<absent>") ? "absent" : toText(setting);
}

void printNames(std::string_view heading, const std::vector<std::string>& names, bool all) {
    Rows rows{{fmt::format("{} ({}):", heading, formatCount(std::ssize(names)))}};
    for (const std::string& name : names)
        rows.push_back({"  " + name});
    if (!names.empty())
        printLimited(std::move(rows), "l", all);
}

void print(const DiffReply& reply, bool all) {
    printLine("A: " + reply.a);
    printLine("B: " + reply.b);
    for (const std::string& note : reply.notes)
        printLine("note: " + note);
    printFindings(reply.findings);
    Rows settings;
    for (const SettingDifference& setting : reply.settings)
        settings.push_back({fmt::format("{} is {} in A and {} in B{}", setting.name, textOf(setting.a),
                                        textOf(setting.b), setting.scope.empty() ? "" : " for " + setting.scope)});
    printLimited(std::move(settings), "l", all);
    printNames("Only in A", reply.onlyInA, all);
    printNames("Only in B", reply.onlyInB, all);
    Rows mismatches{{"Not comparable:", "", ""}};
    Rows rows{{"tensor", "role", "differing", "over tolerance", "max absolute", "at", "A", "B", "max relative", "at"}};
    for (const TensorDifference& found : reply.differences) {
        if (found.mismatch.empty())
            rows.push_back({found.name, found.role,
                            fmt::format("{} of {}", formatCount(found.differing), formatCount(elementsOf(found.shape))),
                            formatCount(found.beyondTolerance), figure(found.maxAbsolute),
                            formatShape(found.maxAbsoluteAt), fmt::format("{:.9g}", found.a),
                            fmt::format("{:.9g}", found.b), figure(found.maxRelative),
                            formatShape(found.maxRelativeAt)});
        else
            mismatches.push_back({"  " + found.name, found.role, found.mismatch});
    }
    const Index differing = std::ssize(rows) - 1;
    if (mismatches.size() > 1)
        printLimited(std::move(mismatches), "lll", all);
    if (differing > 0)
        printLimited(std::move(rows), "llrrrlrrrl", all);
    const std::string compared =
        fmt::format("{} ({})", counted(reply.tensorsCompared, "tensor"), counted(reply.elementsCompared, "element"));
    if (reply.identical)
        printLine(fmt::format("The two are identical in {}.", compared));
    else if (differing == 0)
        printLine(fmt::format("The two DIFFER as listed above; their values agree in {}.", compared));
    else
        printLine(fmt::format("The two {}: values differ in {} of {}.",
                              reply.equal ? "agree within the tolerance" : "DIFFER", formatCount(differing), compared));
}

void printLayers(const std::vector<LayerStatistics>& layers) {
    Rows rows{{"layer", "elements", "weight rms", "weight max", "exp_avg rms", "exp_avg_sq mean", "update rms",
               "update max", "no gradient", "non-finite"}};
    for (const LayerStatistics& layer : layers)
        rows.push_back({layer.layer, formatCount(layer.elements), figure(layer.weightRms), figure(layer.weightMax),
                        figure(layer.expAvgRms), figure(layer.expAvgSqMean), figure(layer.updateRms),
                        figure(layer.updateMax), layer.untouched ? fmt::format("{:.1f}%", 100 * *layer.untouched) : "-",
                        formatCount(layer.nonFinite)});
    printTable(rows, "lrrrrrrrrr");
}

void print(const DoctorReply& reply, bool layers, bool all) {
    constexpr std::size_t mostChanges = 5;
    auto interval = reply.intervals.begin();
    for (Index index = 0; index < std::ssize(reply.checkpoints); ++index) {
        const CheckpointHealth& health = reply.checkpoints[index];
        printLine(fmt::format("{}{}: {}, {}", index > 0 ? "\n" : "", labelOf(health.path, health.step),
                              health.healthy ? "healthy" : "UNHEALTHY", countFindings(health.findings)));
        printFindings(health.findings);
        if (layers)
            printLayers(health.layers);
        if (interval == reply.intervals.end() || interval->to != index)
            continue;
        const CheckpointHealth& before = reply.checkpoints[interval->from];
        printLine(fmt::format("Change since {}, relative to each layer's size; the most unusual first:",
                              before.step ? fmt::format("step {}", *before.step) : before.path));
        Rows rows{{"  layer", "weights", "exp_avg", "exp_avg_sq", "update ratio", "times the median"}};
        for (const LayerChange& change : (interval++)->layers)
            rows.push_back({"  " + change.layer, figure(change.weights), figure(change.expAvg), figure(change.expAvgSq),
                            figure(change.updateRatio), figure(change.score)});
        printLimited(std::move(rows), "lrrrrr", all, mostChanges);
    }
    if (reply.checkpoints.size() > 1)
        printLine(reply.lastHealthyPath.empty()
                      ? "\nThe series is unhealthy from its first checkpoint."
                      : "\nLast healthy: " + labelOf(reply.lastHealthyPath, reply.lastHealthyStep));
}

} // namespace

Command verifyCommand() {
    struct VerifyArguments : Arguments<VerifyRequest> {
        std::vector<std::string> paths;
    };
    const auto given = std::make_shared<VerifyArguments>();
    VerifyRequest& request = given->request;
    return {
        "verify", "Check that a checkpoint is whole, and whether a run would resume from it",
        withOpenOptions(withDegrees({{"PATH", &given->paths, "The checkpoint; several folders are opened as one"},
                                     {"--deep", &request.deep,
                                      "Also read every byte: check CRCs, compare replicas, find NaN and Inf"},
                                     {"--zero-stage", &request.zeroStage, "ZeRO stage of the run that is to resume"},
                                     {"--format", &request.format, "The format that it loads, as for reshape", "NAME"},
                                     jsonOption(given->json)},
                                    request, "the run that is to resume"),
                        request.checkpoint),
        [given] {
            CheckpointRef& checkpoint = given->request.checkpoint;
            checkpoint.path = given->paths.front();
            checkpoint.otherFolders.insert(checkpoint.otherFolders.end(), given->paths.begin() + 1, given->paths.end());
            const VerifyReply reply = perform(given->request);
            given->json ? printJson(toJson(reply)) : print(reply);
            return reply.whole && (!reply.resume || reply.resume->verdict == Resumption::AsIs) ? 0 : 1;
        }};
}

Command latestCommand() {
    const auto given = std::make_shared<Arguments<LatestRequest>>();
    LatestRequest& request = given->request;
    return {"latest",
            "Print the path of the newest whole checkpoint",
            {{"DIR", &request.folder, "A save folder, a Trainer's output folder or a run"},
             {"--with", &request.otherFolders, "The same folder on another disk; may be repeated", "DIR"},
             {"--deep", &request.deep, "Also read every byte of it, as verify --deep does"},
             {"--all", &request.all, "List every checkpoint with its verdict instead"},
             jsonOption(given->json)},
            [given] {
                const LatestReply reply = perform(given->request);
                given->json ? printJson(toJson(reply)) : print(reply, given->request);
                explain(reply, given->request);
                return reply.path.empty() ? 1 : 0;
            }};
}

Command diffCommand() {
    struct DiffArguments : Arguments<DiffRequest> {
        std::optional<double> absolute;
        std::optional<double> relative;
    };
    const auto given = std::make_shared<DiffArguments>();
    DiffRequest& request = given->request;
    std::vector<Option> options{
        {"A", &request.a.path, "A checkpoint"},
        {"B", &request.b.path, "Another"},
        {"--atol", &given->absolute, "Elements agree if |A - B| <= atol + rtol x |B|; both default to 0"},
        {"--rtol", &given->relative, "See --atol"},
        {"--weights-only", &request.weightsOnly, "Leave out moments, the step and all other state of training"},
        {"--all", &given->all, "List every difference, not only the largest"},
        {"--with-a", &request.a.otherFolders, "Another folder of A; may be repeated", "DIR"},
        {"--with-b", &request.b.otherFolders, "Another folder of B; may be repeated", "DIR"},
        {"--base", &request.a.base, "The model that supplies frozen weights which A lacks", "PATH"},
        {"--base-b", &request.b.base, "The same for B", "PATH"},
        {"--rules", &request.a.rules, "How tensors are split between tensor-parallel ranks", "FILE"},
        {"--names", &request.a.names, "Parameter names for optimizer state that has none", "FILE"},
        jsonOption(given->json)};
    for (Option& option : editsFileOptions(request.a)) {
        option.help += option.name == "--edits" ? "; they apply to A" : "";
        options.push_back(std::move(option));
    }
    return {"diff", "Compare two checkpoints tensor by tensor, whatever their formats and layouts", std::move(options),
            [given] {
                DiffRequest& diff = given->request;
                diff.b.rules = diff.a.rules;
                diff.b.names = diff.a.names;
                diff.absoluteTolerance = given->absolute.value_or(0);
                diff.relativeTolerance = given->relative.value_or(0);
                const DiffReply reply = perform(diff);
                given->json ? printJson(toJson(reply)) : print(reply, given->all);
                return reply.equal ? 0 : 1;
            }};
}

Command doctorCommand() {
    struct DoctorArguments : Arguments<DoctorRequest> {
        std::vector<std::string> paths;
        CheckpointRef opening;
        bool layers = false;
    };
    const auto given = std::make_shared<DoctorArguments>();
    return {"doctor", "Look for trouble in the weights and optimizer state of a checkpoint, or of a series",
            withOpenOptions({{"PATH", &given->paths, "Checkpoints; a folder of several stands for all of them"},
                             {"--layers", &given->layers, "Also print a table of every layer's statistics"},
                             {"--all", &given->all, "Rank every layer of a series, not only the first few"},
                             jsonOption(given->json)},
                            given->opening),
            [given] {
                if (given->paths.size() > 1 && !given->opening.otherFolders.empty())
                    refuse("--with belongs to one checkpoint, and {} are given", given->paths.size());
                for (const std::string& path : given->paths)
                    given->request.checkpoints.emplace_back(given->opening).path = path;
                const DoctorReply reply = perform(given->request);
                given->json ? printJson(toJson(reply)) : print(reply, given->layers, given->all);
                return reply.healthy ? 0 : 1;
            }};
}

} // namespace shardscope::cli
