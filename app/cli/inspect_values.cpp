#include "app/cli/inspect_values.h"

#include "app/cli/request.h"
#include "engine/service/analysis_operations.h"
#include "engine/shapes/region.h"
#include "engine/support/text.h"

namespace shardscope::cli {
namespace {

constexpr int defaultBins = 20;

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

} // namespace

std::vector<Option> ValueOptions::after(std::vector<Option> options) {
    options.insert(
        options.end(),
        {{"--tensor", &tensors,
          "Print this tensor's values; with --stats, a name or a pattern such as '*.h.0.*', and may be repeated",
          "NAME"},
         {"--slice", &slice, "Which of its values, as in Python: '3, 0:8' or ':'; without it, a corner", "SLICE"},
         {"--role", &roles,
          "weight, master, exp_avg, exp_avg_sq or another stored role, or the derived update or master_minus_weight",
          "ROLE"},
         {"--replica", &replica, "Print this copy of the values, such as one rank's worker_error"},
         {"--stats", &statistics, "Read the tensors, and print range, mean, norm, zeros and non-finite counts"},
         {"--per-rank", &perRank, "Statistics for each rank's part too"},
         {"--histogram", &histogram, "Statistics with histograms"},
         {"--bins", &bins, "The most bins of a histogram; 20 by default"}});
    return options;
}

bool ValueOptions::given() const {
    return statistics || perRank || histogram || bins || !tensors.empty() || !roles.empty() || !slice.empty() ||
           replica;
}

int ValueOptions::print(const CheckpointRef& checkpoint, bool json) const {
    if (statistics || perRank || histogram || bins) {
        if (!slice.empty() || replica)
            refuse("statistics are of full tensors, so they take neither --slice nor --replica");
        const StatisticsReply reply =
            perform(StatisticsRequest{checkpoint, tensors, roles, bins.value_or(histogram ? defaultBins : 0), perRank});
        json ? printJson(toJson(reply)) : printStatistics(reply, !tensors.empty());
        const auto unreadable =
            std::ranges::find_if(reply.totals, [](const QuantityStatistics& total) { return !total.error.empty(); });
        if (unreadable != reply.totals.end())
            fail("{}; `shardscope verify` lists the damage", unreadable->error);
        return 0;
    }
    if (tensors.size() != 1 || roles.size() > 1)
        refuse("values are printed for one --tensor and at most one --role; --stats takes several");
    const ValuesReply reply =
        perform(ValuesRequest{checkpoint, tensors.front(), roles.empty() ? "" : roles.front(), slice, replica});
    json ? printJson(toJson(reply)) : printValues(reply);
    return 0;
}

} // namespace shardscope::cli
