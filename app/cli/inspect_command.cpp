#include "app/cli/commands.h"
#include "app/cli/request.h"
#include "engine/service/analysis_operations.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/shapes/region.h"
#include "engine/support/text.h"
#include "engine/support/topology_text.h"

namespace shardscope::cli {
namespace {

constexpr Index tensorsShown = 60;
constexpr int defaultBins = 20;

void printSummary(const InspectReply& reply) {
    Rows rows{{"Checkpoint", reply.path},
              {"Format", reply.flavour.empty() || reply.flavour == reply.format
                             ? reply.format
                             : fmt::format("{} ({})", reply.format, reply.flavour)}};
    if (!reply.producer.empty())
        rows.push_back({"Producer", reply.producer});
    if (reply.step)
        rows.push_back({"Step", formatCount(*reply.step)});
    rows.push_back({"Ranks", describeRanks(reply.topology)});
    rows.push_back({"Model", fmt::format("{} in {}", counted(reply.parameters, "parameter"),
                                         counted(reply.tensorCount, "tensor"))});
    if (!reply.family.empty())
        rows.push_back({"Family", reply.family});
    if (reply.lossScale && *reply.lossScale != 1)
        rows.push_back({"Loss scale", fmt::format("{}", *reply.lossScale)});
    rows.push_back({"Headers", reply.whole ? "whole" : "NOT WHOLE"});
    printTable(rows, "ll");

    rows = {{fmt::format("Stored in {}", counted(reply.fileCount, "file")), formatBytes(reply.storedBytes)}};
    std::vector<RoleBytes> parts = reply.bytesByRole;
    parts.insert(parts.end(), {{"padding", reply.paddingBytes}, {"unused", reply.unusedBytes}});
    for (const RoleBytes& part : parts)
        if (part.bytes > 0)
            rows.push_back({"  " + part.role, formatBytes(part.bytes)});
    printLine();
    printTable(rows, "lr");
}

void printGroups(const std::vector<GroupInfo>& groups) {
    Rows rows{{"Group", "Tensors", "Elements", "Step", "Hyperparameters"}};
    for (const GroupInfo& group : groups) {
        std::vector<std::string> settings;
        for (const auto& [key, value] : group.hyperparameters.object())
            if (!value.isNull() && !(value == Json(false)))
                settings.push_back(fmt::format(
                    "{}={}", key, value.isNumber() ? fmt::format("{:.6g}", value.number()) : toText(value)));
        rows.push_back({std::to_string(rows.size() - 1), formatCount(group.tensors), formatCount(group.elements),
                        group.step ? formatCount(*group.step) : "", join(settings, " ")});
    }
    printLine();
    printTable(rows, "rrrrl");
}

void printTensors(const InspectReply& reply) {
    Rows rows{{"Tensor", "Shape", "Kind", "Weights from", "Also stored"}};
    for (const TensorInfo& tensor : reply.tensors) {
        std::string source;
        std::vector<std::string> others;
        for (const RoleInfo& role : tensor.roles)
            (role.role == tensor.source ? source : others.emplace_back()) =
                role.role == "weight" || role.role == "master" ? fmt::format("{} {}", role.dtype, role.role)
                                                               : role.role;
        rows.push_back({tensor.name, formatShape(tensor.shape), tensor.kind == "unknown" ? "" : tensor.kind, source,
                        join(others, ", ")});
        for (const std::string& alias : tensor.aliases)
            rows.push_back({alias, formatShape(tensor.shape), "tied", tensor.name, ""});
    }
    printLine();
    printTable(rows, "lllll");
    if (std::ssize(reply.tensors) < reply.tensorCount)
        printLine(
            fmt::format("and {} more; --all lists them", formatCount(reply.tensorCount - std::ssize(reply.tensors))));
}

void printInspection(const InspectReply& reply) {
    printSummary(reply);
    if (!reply.edits.empty())
        printLine("\nMade by these edits");
    for (const Json& edit : reply.edits)
        printLine("  " + toText(edit));
    if (!reply.groups.empty())
        printGroups(reply.groups);
    if (!reply.tensors.empty())
        printTensors(reply);
    if (!reply.findings.empty())
        printLine();
    printFindings(reply.findings);
}

template <class Reply>
void printOrigin(const Reply& reply) {
    printLine("Checkpoint " + reply.path);
    printFindings(reply.findings);
}

void addRow(Rows& rows, const std::string& tensor, const std::string& quantity, const Summary& summary) {
    std::vector<std::string>& row = rows.emplace_back(std::vector{tensor, quantity, formatCount(summary.count)});
    const bool anyFinite = summary.count > summary.nans + summary.infinities;
    for (const double value : {summary.min, summary.max, summary.mean, summary.rms, summary.norm})
        row.push_back(anyFinite ? fmt::format("{:.4g}", value) : "-");
    for (const Index count : {summary.zeros, summary.nans, summary.infinities})
        row.push_back(formatCount(count));
}

void printHistogram(const QuantityStatistics& figures) {
    constexpr Index longestBar = 40;
    // Variances span many decades.
    const bool logarithmic =
        figures.signal == "exp_avg_sq" && figures.summary.min >= 0 && !figures.logHistogram.counts.empty();
    const Histogram& histogram = logarithmic ? figures.logHistogram : figures.histogram;
    if (histogram.counts.empty())
        return;
    printLine(fmt::format("\n{} ({}){}", figures.tensor.empty() ? "all tensors" : figures.tensor, figures.signal,
                          logarithmic ? ", on a log scale without zeros" : ""));
    const Index highest = std::ranges::max(histogram.counts);
    Rows rows{{"from", "to", "count", ""}};
    for (std::size_t bin = 0; bin < histogram.counts.size(); ++bin)
        rows.push_back({fmt::format("{:.4g}", histogram.edges[bin]), fmt::format("{:.4g}", histogram.edges[bin + 1]),
                        formatCount(histogram.counts[bin]),
                        std::string(ceilDiv(histogram.counts[bin] * longestBar, highest), '#')});
    printTable(rows, "rrrl");
}

void printStatistics(const StatisticsReply& reply, bool ofChosenTensors) {
    printOrigin(reply);
    Rows rows{{"tensor", "role", "count", "min", "max", "mean", "rms", "norm", "zeros", "NaN", "Inf"}};
    const bool oneTensor = reply.tensors.size() == reply.totals.size() && ofChosenTensors;
    for (const auto* list : {&reply.tensors, &reply.totals}) {
        for (const QuantityStatistics& figures : *list) {
            const std::string name = figures.tensor.empty() ? "total" : figures.tensor;
            if (list == &reply.totals && oneTensor)
                break;
            if (figures.error.empty())
                addRow(rows, name, figures.signal, figures.summary);
            else
                rows.push_back({name, figures.signal, "unreadable"});
            for (const RankSummary& rank : figures.ranks)
                addRow(rows, fmt::format("  rank {}", rank.rank), "", rank.summary);
        }
    }
    printTable(rows, "llrrrrrrrrr");
    for (const QuantityStatistics& figures : ofChosenTensors ? reply.tensors : reply.totals)
        printHistogram(figures);
}

std::string textOf(const Json& value, bool isDouble) {
    if (value.isString())
        return value.string();
    if (value.isInteger())
        return std::to_string(value.integer());
    // The fmt library prints the fewest digits that read back as the same number.
    return isDouble ? fmt::format("{}", value.number()) : fmt::format("{}", static_cast<float>(value.number()));
}

void printValues(const ValuesReply& reply) {
    printOrigin(reply);
    std::vector<std::string> axes;
    for (std::size_t axis = 0; axis < reply.size.size(); ++axis)
        axes.push_back(fmt::format("{}:{}", reply.offset[axis], reply.offset[axis] + reply.size[axis]));
    printLine(fmt::format("{}[{}] ({}, {}, of {})", reply.tensor, join(axes, ", "), reply.signal, reply.dtype,
                          formatShape(reply.shape)));
    if (reply.values.empty())
        return;
    constexpr Index vectorColumns = 8;
    const Index columns = reply.size.size() > 1 ? reply.size.back() : vectorColumns;
    Rows rows;
    for (Index at = 0; at < std::ssize(reply.values); ++at) {
        if (at % columns == 0) {
            Shape index = unflatten(at, reply.size);
            std::ranges::transform(index, reply.offset, index.begin(), std::plus<>());
            rows.push_back({formatShape(index)});
        }
        rows.back().push_back(textOf(reply.values[at], reply.dtype == "float64"));
    }
    printTable(rows, "l" + std::string(columns, 'r'));
}

struct InspectArguments {
    InspectRequest request;
    bool all = false;
    bool json = false;
    bool statistics = false;
    bool perRank = false;
    bool histogram = false;
    std::optional<int> bins;
    std::vector<std::string> tensors;
    std::vector<std::string> roles;
    std::string slice;
    std::optional<Index> replica;

    int run() {
        if (statistics || perRank || histogram || bins)
            return showStatistics();
        return tensors.empty() && roles.empty() && slice.empty() && !replica ? showSummary() : showValues();
    }

    int showSummary() {
        if (!all && !json)
            request.tensorLimit = tensorsShown;
        const InspectReply reply = perform(request);
        json ? printJson(toJson(reply)) : printInspection(reply);
        return reply.whole ? 0 : 1;
    }

    int showStatistics() const {
        if (!slice.empty() || replica)
            refuse("statistics are of full tensors, so they take neither --slice nor --replica");
        const StatisticsReply reply = perform(
            StatisticsRequest{request.checkpoint, tensors, roles, bins.value_or(histogram ? defaultBins : 0), perRank});
        json ? printJson(toJson(reply)) : printStatistics(reply, !tensors.empty());
        for (const QuantityStatistics& total : reply.totals)
            if (!total.error.empty())
                fail("{}; `shardscope verify` lists the damage", total.error);
        return 0;
    }

    int showValues() const {
        if (tensors.size() != 1 || roles.size() > 1)
            refuse("values are printed for one --tensor and at most one --role; --stats takes several");
        const ValuesReply reply = perform(
            ValuesRequest{request.checkpoint, tensors.front(), roles.empty() ? "" : roles.front(), slice, replica});
        json ? printJson(toJson(reply)) : printValues(reply);
        return 0;
    }
};

} // namespace

Command inspectCommand() {
    const auto given = std::make_shared<InspectArguments>();
    const std::vector<Option> options{
        {"PATH", &given->request.checkpoint.path, "A checkpoint's folder, or one file in it"},
        {"--all", &given->all, "List every tensor"},
        jsonOption(given->json),
        {"--tensor", &given->tensors,
         "Print this tensor's values; with --stats, a name or a pattern such as '*.h.0.*', and may be repeated",
         "NAME"},
        {"--slice", &given->slice, "Which of its values, as in Python: '3, 0:8' or ':'; without it, a corner", "SLICE"},
        {"--role", &given->roles,
         "weight, master, exp_avg, exp_avg_sq or another stored role, or the derived update or master_minus_weight",
         "ROLE"},
        {"--replica", &given->replica, "Print this copy of the values, such as one rank's worker_error"},
        {"--stats", &given->statistics, "Read the tensors, and print range, mean, norm, zeros and non-finite counts"},
        {"--per-rank", &given->perRank, "Statistics for each rank's part too"},
        {"--histogram", &given->histogram, "Statistics with histograms"},
        {"--bins", &given->bins, "The most bins of a histogram; 20 by default"}};
    return {"inspect", "Show a checkpoint's format, step, topology and tensors, or their statistics and values",
            withOpenOptions(options, given->request.checkpoint), [given] { return given->run(); }};
}

} // namespace shardscope::cli
