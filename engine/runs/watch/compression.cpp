#include "engine/runs/watch/compression.h"

#include "engine/analysis/doctor/layers.h"
#include "engine/support/text.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardscope {
namespace {

/// The 1-bit Adam paper freezes once the variance's norm changes by less than this within 1 / (1 - beta2) steps.
constexpr double settledChange = 0.04;
constexpr std::size_t mostTensorRows = 48;
constexpr std::size_t mostMapCells = 200'000;

/// The latest ones stand for the run as it is now.
std::vector<double> lastValues(const Series& series) {
    const std::span<const double> values = series.values().last(std::min<std::size_t>(series.values().size(), 2000));
    return {values.begin(), values.end()};
}

ErrorMap mapOf(const RankHistory& rank, const CompressionRequest& request) {
    const ErrorRows rows(rank.tensors, request.byTensor);
    std::vector<const CompressionEvent*> visible;
    for (const CompressionEvent& event : rank.compression)
        if (event.step >= request.window.first.value_or(0) && event.step <= request.window.last.value_or(event.step))
            visible.push_back(&event);
    const auto most = static_cast<Index>(std::min(static_cast<std::size_t>(request.window.buckets),
                                                  1 + mostMapCells / std::max<std::size_t>(1, rank.tensors.size())));
    const auto stride = static_cast<std::size_t>(ceilDiv(std::ssize(visible), most));
    std::vector<Index> columns;
    std::vector<std::vector<float>> values;
    for (std::size_t at = 0; at < visible.size(); ++at) {
        std::vector<float> column = rows.relative(visible[at]->workerError, visible[at]->norm);
        if (at % stride == 0) {
            columns.push_back(visible[at]->step);
            values.push_back(std::move(column));
        } else {
            std::ranges::transform(column, values.back(), values.back().begin(),
                                   [](float a, float b) { return std::isnan(a) || a > b ? a : b; });
        }
    }
    return rows.map(std::move(columns), values);
}

Index timeConstantOf(const OptimizerConfig& optimizer) {
    return std::max<Index>(1, std::llround(1 / (1 - optimizer.beta2)));
}

/// Returns the relative change over one time constant. Within the first, the variance grew from zero, so all is change.
Series varianceChange(const Series& variance, Index timeConstant) {
    Series change;
    const std::span<const Index> steps = variance.steps();
    const std::span<const double> norms = variance.values();
    for (std::size_t at = 0, next = 0; at < steps.size(); ++at) {
        const Index then = steps[at] - timeConstant;
        while (steps[next] < then)
            ++next;
        const Index stepBefore = next > 0 ? steps[next - 1] : 0;
        const double normBefore = next > 0 ? norms[next - 1] : 0;
        const double share = static_cast<double>(then - stepBefore) / static_cast<double>(steps[next] - stepBefore);
        const double old = then > 0 ? std::lerp(normBefore, norms[next], share) : 0;
        if (const double larger = std::max(norms[at], old); larger != 0)
            change.append(steps[at], std::abs(norms[at] - old) / larger);
    }
    return change;
}

std::optional<Index> settledFrom(const Series& change) {
    std::size_t first = change.values().size();
    while (first > 0 && change.values()[first - 1] < settledChange)
        --first;
    return first < change.steps().size() ? std::optional(change.steps()[first]) : std::nullopt;
}

Finding adviseOnFreezing(const RunConfig& config, const Series& change, const CompressionReport& report) {
    const char* key = config.optimizer.freezeKey();
    const Index freezeStep = config.optimizer.frozenFrom();
    const Index warmup = config.scheduler.risingSteps();
    const Index timeConstant = timeConstantOf(config.optimizer);
    if (freezeStep < warmup)
        return {Severity::Warning, "freeze_in_warmup",
                fmt::format("The variance freezes at step {}, while the learning rate still rises.", freezeStep),
                fmt::format("Set {} to {} or later, or shorten the warm-up.", key, warmup)};
    if (report.settledStep) {
        const Index enough = std::max(*report.settledStep, warmup);
        return {Severity::Note, "variance_settled",
                fmt::format("The variance has been settled since step {}.", *report.settledStep),
                enough < freezeStep - freezeStep / 10 ? fmt::format("A {} of {} would start compressing {} sooner.",
                                                                    key, enough, counted(freezeStep - enough, "step"))
                                                      : fmt::format("{} is well chosen.", key)};
    }
    if (change.empty())
        return {Severity::Note, "variance_unknown", "The variance has not been sampled in this run yet."};
    if (freezeStep <= timeConstant)
        return {
            Severity::Warning, "variance_unsettled",
            fmt::format("The variance needs more than its time constant of {} steps to settle, and freezes at step {}.",
                        timeConstant, freezeStep),
            fmt::format("If the loss lags behind Adam's, raise {} or lower beta2.", key)};
    return {report.frozen ? Severity::Warning : Severity::Note, "variance_unsettled",
            fmt::format("At step {} the variance still moved by {:.0f}% in {} steps; under {:.0f}% counts as settled.",
                        change.steps().back(), 100 * change.values().back(), timeConstant, 100 * settledChange),
            report.frozen ? fmt::format("If the loss lags behind Adam's, raise {}.", key) : ""};
}

std::optional<CompressionTraffic> trafficOf(const RunHistory& history) {
    const std::vector<double> compressed = lastValues(history.seriesOf("compressed/bytes"));
    if (compressed.empty())
        return std::nullopt;
    const auto toIndex = [](double bytes) { return static_cast<Index>(std::clamp(bytes, -9e18, 9e18)); };
    CompressionTraffic traffic{.plainPerStep = history.prediction().bytesPerStep,
                               .compressedPerStep = toIndex(std::reduce(compressed.begin(), compressed.end()) /
                                                            static_cast<double>(compressed.size())),
                               .saved = toIndex(history.seriesOf("bytes_uncompressed").values().back() -
                                                history.seriesOf("bytes_sent").values().back())};
    const Series& plainCompute = history.seriesOf("plain/compute");
    if (plainCompute.empty())
        return traffic;
    traffic.extraSeconds =
        medianOf(lastValues(history.seriesOf("compressed/compute"))) - medianOf(lastValues(plainCompute));
    if (*traffic.extraSeconds > 0 && traffic.plainPerStep > traffic.compressedPerStep)
        traffic.breakEvenSpeed =
            static_cast<double>(traffic.plainPerStep - traffic.compressedPerStep) / *traffic.extraSeconds;
    return traffic;
}

std::string describeSavings(const RunHistory& history, const CompressionReport& report) {
    const std::vector<double> compressed = lastValues(history.seriesOf("compressed/seconds"));
    const std::vector<double> plain = lastValues(history.seriesOf("plain/seconds"));
    if (compressed.empty())
        return fmt::format("Nothing is compressed before step {}.", report.freezeStep.value_or(0));
    std::vector<std::string> parts;
    if (const std::optional<CompressionTraffic>& traffic = report.traffic; traffic && traffic->compressedPerStep > 0)
        parts.push_back(
            fmt::format("sends {:.3g} times less, which has saved each rank {}",
                        static_cast<double>(traffic->plainPerStep) / static_cast<double>(traffic->compressedPerStep),
                        formatBytes(std::max<Index>(0, traffic->saved))));
    if (const double saved = medianOf(plain) - medianOf(compressed); !plain.empty())
        parts.push_back(
            fmt::format("takes {:.3g} ms {} than a plain one", 1000 * std::abs(saved), saved >= 0 ? "less" : "more"));
    return parts.empty() ? "Every step so far is compressed."
                         : fmt::format("A compressed step {}.", join(parts, ", and "));
}

} // namespace

std::vector<LayerError> worstRowsOf(const ErrorMap& map, bool lastColumnOnly) {
    std::vector<LayerError> rows;
    const std::size_t columns = map.columns.size();
    const auto rankable = [](double error) { return std::isnan(error) ? INFINITY : error; };
    for (std::size_t row = 0; columns > 0 && row < map.rows.size(); ++row) {
        const std::span values =
            std::span(map.values).subspan(row * columns, columns).last(lastColumnOnly ? 1 : columns);
        rows.push_back({map.rows[row], std::ranges::max(values, {}, rankable)});
    }
    std::ranges::stable_sort(rows, std::greater(), [&](const LayerError& row) { return rankable(row.error); });
    return rows;
}

ErrorRows::ErrorRows(const std::vector<std::string>& tensors, std::optional<bool> byTensor)
    : m_byTensor(byTensor.value_or(tensors.size() <= mostTensorRows)) {
    std::map<std::string_view, std::size_t> rows;
    for (const std::string& tensor : tensors) {
        const auto [row, isNew] = rows.emplace(m_byTensor ? std::string_view(tensor) : layerOf(tensor), m_names.size());
        if (isNew)
            m_names.emplace_back(row->first);
        m_rowOf.push_back(row->second);
    }
}

std::vector<float> ErrorRows::relative(const std::vector<float>& errors, const std::vector<float>& norms) const {
    std::vector<std::pair<double, double>> sums(m_names.size());
    for (std::size_t tensor = 0; tensor < std::min({m_rowOf.size(), errors.size(), norms.size()}); ++tensor) {
        sums[m_rowOf[tensor]].first += std::pow(double{errors[tensor]}, 2);
        sums[m_rowOf[tensor]].second += std::pow(double{norms[tensor]}, 2);
    }
    std::vector<float> values;
    for (const auto& [error, norm] : sums)
        values.push_back(error == 0 ? 0 : static_cast<float>(std::sqrt(error / norm)));
    return values;
}

ErrorMap ErrorRows::map(std::vector<Index> columns, const std::vector<std::vector<float>>& values) const {
    ErrorMap map{m_names, std::move(columns), {}, m_byTensor};
    for (std::size_t row = 0; row < m_names.size(); ++row)
        for (const std::vector<float>& column : values)
            map.values.push_back(column[row]);
    return map;
}

void rankMasked(std::vector<MaskedTensor>& tensors) {
    std::erase_if(tensors, [](const MaskedTensor& tensor) { return tensor.masked == 0 && tensor.exposed == 0; });
    std::ranges::stable_sort(tensors, std::greater(),
                             [](const MaskedTensor& tensor) { return std::pair(tensor.exposed, tensor.masked); });
}

CompressionReport compressionOf(const RunHistory& history, const CompressionRequest& request) {
    const RunConfig& config = history.config();
    const OptimizerConfig& optimizer = config.optimizer;
    if (!optimizer.compresses())
        return {.absence = "This run's optimizer does not compress. OneBitAdam, OneBitLamb and ZeroOneAdam do."};
    if (request.rank < 0 || request.rank >= std::min(config.ranks, RunHistory::detailedRanks))
        refuse("the errors by step are kept for ranks 0 to {}, not for rank {}",
               std::min(config.ranks, RunHistory::detailedRanks) - 1, request.rank);
    CompressionReport report{.freezeStep = history.freezeStep().value_or(optimizer.frozenFrom()),
                             .frozen = history.freeze.has_value(),
                             .map = mapOf(history.ranks[static_cast<std::size_t>(request.rank)], request),
                             .traffic = trafficOf(history)};
    for (const auto& [name, series] : history.series)
        if (name == "cosine" || name == "loss" || name == "bytes_sent" || name == "bytes_uncompressed" ||
            name.find("_error/") != std::string::npos)
            report.curves.push_back(series.summarize(name, request.window));
    const Series change = varianceChange(history.seriesOf("variance"), timeConstantOf(optimizer));
    report.curves.push_back(change.summarize("variance_change", request.window));
    report.settledStep = settledFrom(change);
    report.advice = adviseOnFreezing(config, change, report);

    for (int rank = 0; const RankHistory& own : history.ranks) {
        if (!own.compression.empty())
            report.ranks.push_back(
                {rank, totalNorm(own.compression.back().workerError), totalNorm(own.compression.back().serverError)});
        ++rank;
    }
    const RankHistory& first = history.ranks.front();
    for (std::size_t tensor = 0; tensor < std::min(first.tensors.size(), first.elements.size()); ++tensor) {
        report.elements = checkedAdd(report.elements, first.elements[tensor]);
        if (history.freeze && tensor < history.freeze->masked.size())
            report.masked.push_back({first.tensors[tensor], first.elements[tensor], history.freeze->masked[tensor]});
    }
    rankMasked(report.masked);
    report.worst = worstRowsOf(report.map, true);
    report.verdict.sentence = describeSavings(history, report);
    return report;
}

} // namespace shardscope
