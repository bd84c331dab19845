#include "engine/runs/watch/alerts.h"

#include "engine/analysis/doctor/doctor.h"
#include "engine/analysis/doctor/layers.h"
#include "engine/analysis/verify/non_finite.h"
#include "engine/support/text.h"

#include <numeric>
#include <set>

namespace shardscope {
namespace {

constexpr std::size_t mostOfAKind = 100;
/// Trouble within this many steps of an earlier one of its kind is the same trouble.
constexpr Index sameTroubleSteps = 20;
/// A loss is judged by the values before it, without the last few, in which a slow spike may already have begun.
constexpr std::size_t baselineValues = 50;
constexpr std::size_t fewestBaselineValues = 8;
constexpr std::size_t risingValues = 5;
constexpr double gradientSpikeRatio = 10;

struct Baseline {
    double median = 0;
    double deviation = 0;
};

std::optional<Baseline> baselineOf(std::span<const double> before) {
    std::vector<double> values(before.begin(), before.end());
    std::erase_if(values, [](double value) { return !std::isfinite(value); });
    if (values.size() < fewestBaselineValues)
        return std::nullopt;
    Baseline baseline{.median = medianOf(values)};
    // Noise is measured between neighbours, because the fall of a young loss is no noise.
    std::adjacent_difference(values.begin(), values.end(), values.begin(),
                             [](double later, double earlier) { return std::abs(later - earlier); });
    // The factor makes the median distance of two normal values their standard deviation.
    baseline.deviation = 1.0484 * medianOf({values.begin() + 1, values.end()});
    return baseline;
}

bool exceeds(double value, double level) {
    return value > level + 0.1 * std::abs(level);
}

class LiveRules {
public:
    LiveRules(const RunHistory& history, const Series& loss, const Series& lossScale)
        : m_history(history), m_loss(loss), m_lossScale(lossScale) {}

    void nonFiniteValues() {
        std::map<Index, std::string> onsets;
        for (std::size_t at = 0; at < m_loss.values().size(); ++at)
            if (!std::isfinite(m_loss.values()[at]) && (at == 0 || std::isfinite(m_loss.values()[at - 1])))
                onsets.emplace(m_loss.steps()[at], "the loss");
        for (const auto& [step, anomaly] : m_history.anomalies)
            if (anomaly.event.probe == Probe::Gradient && !std::isfinite(anomaly.event.ratio))
                onsets.emplace(step, "the gradient");
        std::optional<Index> last;
        for (const auto& [step, what] : onsets) {
            if (!last || step > *last + sameTroubleSteps) {
                const RankAnomaly* cause = causeOf(step, step, false);
                add({.code = std::string(nonFiniteCode),
                     .message = fmt::format("{} is not finite at step {}{}", what, step, origin(cause)),
                     .advice = "Resume from a checkpoint before this step, with a lower learning rate or other data."},
                    step, cause);
            }
            last = step;
        }
        nonFiniteSamples(onsets);
    }

    void spikes() {
        std::set<Index> begun;
        const auto isNew = [&](Index step) {
            const auto near = begun.lower_bound(step - sameTroubleSteps);
            return (near == begun.end() || *near > step + sameTroubleSteps) && begun.insert(step).second;
        };
        constexpr const char* advice = "If the loss does not come back, resume from before this step with a lower "
                                       "learning rate or beta2, or past these batches.";
        for (std::size_t at = fewestBaselineValues; at < m_loss.values().size(); ++at) {
            const std::optional<std::size_t> first = startOfSpike(m_loss.values(), at);
            if (!first)
                continue;
            // A bad update shows in the loss a step or two later.
            const RankAnomaly* cause = causeOf(m_loss.steps()[*first] - 2, m_loss.steps()[at], true);
            const Index step = std::min(m_loss.steps()[*first], cause ? cause->event.step : m_loss.steps()[at]);
            if (isNew(step))
                add({.severity = Severity::Warning,
                     .code = "loss_spike",
                     .message =
                         fmt::format("the loss jumped from {:.4g} to {:.4g} at step {}{}", m_loss.values()[*first - 1],
                                     m_loss.values()[at], m_loss.steps()[at], origin(cause)),
                     .advice = advice},
                    step, cause);
        }
        for (const auto& [step, anomaly] : m_history.anomalies)
            if (const AnomalyEvent& event = anomaly.event; event.probe == Probe::Gradient &&
                                                           std::isfinite(event.ratio) &&
                                                           event.ratio > gradientSpikeRatio && isNew(step)) {
                const RankAnomaly* cause = causeOf(step, step, true);
                add({.severity = Severity::Warning,
                     .code = "gradient_spike",
                     .message = fmt::format("the gradient jumped at step {}{}", step, origin(cause)),
                     .advice = advice},
                    step, cause);
            }
    }

    /// A layer that hardly trains is left to `doctor`, as that is not urgent.
    void outlyingUpdates() {
        std::set<std::string> reported;
        for (const Index step : m_history.layers.steps()) {
            if (std::ranges::all_of(m_history.layers.digestAt(step).outliers, [&](int layer) {
                    return reported.contains(m_history.layers.names()[static_cast<std::size_t>(layer)]);
                }))
                continue;
            std::vector<UpdateSize> sizes;
            for (const LayerSample& layer : m_history.layers.layersAt(step))
                sizes.push_back({layer.layer, layer.updateRms.value_or(0), layer.activeElements});
            for (const UpdateOutlier& outlier : findUpdateOutliers(sizes))
                if (const std::string& layer = sizes[outlier.layer].layer;
                    outlier.isHigh && reported.insert(layer).second)
                    addAtStep(outlier.finding, step, layer);
        }
    }

    void collapsedLossScale() {
        // Only a scale that has fallen is a dynamic one.
        for (std::size_t at = 1; at < m_lossScale.values().size(); ++at)
            if (m_lossScale.values()[at] < m_lossScale.values()[at - 1])
                if (const std::optional<Finding> finding = judgeLossScale(m_lossScale.values()[at], 1, true))
                    return addAtStep(*finding, m_lossScale.steps()[at], {});
    }

    void ignoredResume() {
        const Attempt& attempt = m_history.attempt();
        if (const std::optional<Index> step = m_history.startStep;
            attempt.script && step == 0 && attempt.resumeStep > 0)
            add({.code = "not_resumed",
                 .message = fmt::format("the script was given {}, of step {}, but starts again from step 0",
                                        attempt.resume, attempt.resumeStep),
                 .advice = "Stop it before it saves over its checkpoints, and make it load $SHARDSCOPE_RESUME."},
                0, nullptr);
    }

    std::vector<Alert> alerts;

private:
    /// Returns where the rise began, if the value at `at` is a spike.
    static std::optional<std::size_t> startOfSpike(std::span<const double> loss, std::size_t at) {
        const std::size_t end = std::max(fewestBaselineValues, at - risingValues);
        if (!std::isfinite(loss[at]) || !exceeds(loss[at], loss[end - 1]) || loss[at] <= loss[at - 1])
            return std::nullopt;
        const std::span<const double> before = loss.first(end).last(std::min(end, baselineValues));
        // The peak of the whole baseline would hide a spike while the loss still falls fast.
        if (std::ranges::any_of(before.last(std::min<std::size_t>(before.size(), std::max<std::size_t>(5, end / 4))),
                                [&](double value) { return std::isfinite(value) && !exceeds(loss[at], value); }))
            return std::nullopt;
        const std::optional<Baseline> baseline = baselineOf(before);
        // A loss that has all but reached zero may jump by any factor and mean nothing.
        const double floor = std::isfinite(loss[0]) ? 0.05 * std::abs(loss[0]) : 0;
        if (!baseline || loss[at] - baseline->median <= std::max(8 * baseline->deviation, floor))
            return std::nullopt;
        std::size_t first = at;
        while (first > end && loss[first - 1] > baseline->median + 4 * baseline->deviation)
            --first;
        return first;
    }

    /// Trouble flows forward through outputs and backward through gradients, and an output comes before any gradient.
    const RankAnomaly* causeOf(Index first, Index last, bool finite) const {
        const auto precedence = [](const AnomalyEvent& event) {
            return std::tuple(event.step, event.probe,
                              event.probe == Probe::Output ? event.place
                              : std::isfinite(event.ratio) ? -event.ratio
                                                           : -event.place);
        };
        const RankAnomaly* cause = nullptr;
        for (auto each = m_history.anomalies.lower_bound(first); each != m_history.anomalies.upper_bound(last); ++each)
            if (std::isfinite(each->second.event.ratio) == finite &&
                (!cause || precedence(each->second.event) < precedence(cause->event)))
                cause = &each->second;
        return cause;
    }

    static std::string origin(const RankAnomaly* cause) {
        if (!cause)
            return {};
        const AnomalyEvent& event = cause->event;
        return fmt::format(
            "; it began in the {} of {}{}", nameOf(event.probe), event.layer,
            std::isfinite(event.ratio)
                ? fmt::format(", which at step {} was {:.3g} times its recent peak", event.step, event.ratio)
                : "");
    }

    /// A sample also sees what never reaches the loss, such as an infinite variance.
    void nonFiniteSamples(const std::map<Index, std::string>& onsets) {
        Index before = -1;
        bool wasFinite = true;
        for (const Index step : m_history.layers.steps()) {
            const bool isFinite = !m_history.layers.digestAt(step).nonFinite;
            std::vector<std::string> names;
            for (const LayerSample& layer :
                 wasFinite && !isFinite ? m_history.layers.layersAt(step) : std::vector<LayerSample>())
                if (layer.nonFiniteWeights > 0 || layer.nonFiniteMoments > 0)
                    names.push_back(layer.layer);
            const auto onset = onsets.upper_bound(before);
            if (!names.empty() && (onset == onsets.end() || onset->first > step + 1))
                addAtStep({.code = std::string(nonFiniteCode),
                           .message = fmt::format("the weights or moments of {} are not finite", joinFirst(names)),
                           .advice = "Resume from an earlier checkpoint, or `repair` a later one."},
                          step, names.front());
            wasFinite = isFinite;
            before = step;
        }
    }

    void addAtStep(Finding finding, Index step, const std::string& layer) {
        finding.message = fmt::format("at step {}, {}", step, finding.message);
        keep({std::move(finding), step, layer});
    }

    void add(Finding finding, Index step, const RankAnomaly* cause) {
        if (cause)
            finding.rank = cause->rank;
        keep({std::move(finding), step, cause ? cause->event.layer : ""});
    }

    void keep(Alert alert) {
        alert.attempt = m_history.attemptAt(alert.step);
        if (const auto next = std::ranges::lower_bound(m_loss.steps(), alert.step); next != m_loss.steps().begin())
            alert.unseenSteps = alert.step - 1 - *std::prev(next);
        if (++m_counts[alert.code] <= mostOfAKind)
            alerts.push_back(std::move(alert));
    }

    const RunHistory& m_history;
    const Series& m_loss;
    const Series& m_lossScale;
    std::map<std::string, std::size_t> m_counts;
};

std::vector<Alert> applyRules(LiveRules rules) {
    rules.nonFiniteValues();
    rules.spikes();
    rules.outlyingUpdates();
    rules.collapsedLossScale();
    rules.ignoredResume();
    return std::move(rules.alerts);
}

} // namespace

std::vector<Alert> alertsOf(const RunHistory& history) {
    return applyRules({history, history.seriesOf("loss"), history.seriesOf("loss_scale")});
}

std::vector<Alert> alertsOf(const Series* loss, const Series* lossScale) {
    const RunHistory nothingElse("/");
    const Series none;
    return applyRules({nothingElse, loss ? *loss : none, lossScale ? *lossScale : none});
}

std::vector<Alert> alertsOf(const CheckpointWatch& checkpoints, const RunStatus& status) {
    constexpr double longestPause = 300;
    const std::vector<CheckpointWatch::Verdict> verdicts = checkpoints.verdicts();
    double newestWhole = 0;
    for (const CheckpointWatch::Verdict& verdict : verdicts)
        if (verdict.checkpoint.damage.empty())
            newestWhole = std::max(newestWhole, verdict.written);
    std::vector<Alert> alerts;
    for (const auto& [checkpoint, samples, written] : verdicts)
        // A trainer that prunes an old checkpoint also leaves it incomplete for a moment.
        if (const double quiet = secondsSinceEpoch() - written;
            !checkpoint.damage.empty() &&
            (status.state != RunState::Running || quiet > longestPause || (written < newestWhole && quiet > 1)))
            alerts.push_back({{.code = "damaged_checkpoint",
                               .message = fmt::format("{} cannot be resumed: {}", checkpoint.path, checkpoint.damage),
                               .advice = "A restart passes over it. `shardscope verify` says more.",
                               .file = checkpoint.path},
                              checkpoint.step,
                              {},
                              status.attempt});
    return alerts;
}

} // namespace shardscope
