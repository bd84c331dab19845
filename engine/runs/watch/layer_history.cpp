#include "engine/runs/watch/layer_history.h"

#include "engine/analysis/doctor/layers.h"

#include <algorithm>

namespace shardscope {
namespace {

template <class T>
T entryOf(const std::vector<T>& list, std::size_t at, T absent = {}) {
    return at < list.size() ? list[at] : absent;
}

/// Counts come from a file, so their sum must not overflow.
void addCount(Index& sum, Index count) {
    constexpr Index most = Index{1} << 60;
    sum = std::min(most, sum + std::clamp<Index>(count, 0, most));
}

/// A NaN stays.
void widen(std::array<float, 2>& range, double low, double high) {
    const bool isNan = std::isnan(range[0]) || std::isnan(low) || std::isnan(high);
    range[0] = isNan ? NAN : std::min(range[0], static_cast<float>(low));
    range[1] = isNan ? NAN : std::max(range[1], static_cast<float>(high));
}

std::optional<double> endOfRange(const std::array<float, 2>& range, std::size_t end) {
    return range[0] > range[1] ? std::nullopt : std::optional<double>(range[end]);
}

} // namespace

int LayerHistory::numberOf(const std::string& layer) {
    const auto [entry, isNew] = m_numbers.try_emplace(layer, static_cast<int>(m_names.size()));
    if (isNew)
        m_names.push_back(layer);
    return entry->second;
}

void LayerHistory::order(const std::vector<std::string>& layers) {
    for (const std::string& layer : layers)
        numberOf(layer);
}

void LayerHistory::add(const LayersEvent& event) {
    std::vector<Sums>& sample = m_samples[event.step];
    m_digests.erase(event.step);
    if (const auto next = m_samples.upper_bound(event.step); next != m_samples.end())
        m_digests.erase(next->first);
    sample.reserve(std::max(sample.size(), event.layers.size()));
    int layer = -1;
    for (std::size_t at = 0; at < event.layers.size(); ++at) {
        // A rank's layers mostly follow one another, which saves looking them up.
        const auto next = static_cast<std::size_t>(layer + 1);
        layer = next < m_names.size() && m_names[next] == event.layers[at] ? layer + 1 : numberOf(event.layers[at]);
        auto sums = std::ranges::lower_bound(sample, layer, {}, &Sums::layer);
        if (sums == sample.end() || sums->layer != layer)
            sums = sample.insert(sums, {.layer = layer, .total = entryOf(event.totals, at, Index{-1})});
        addCount(sums->elements, entryOf(event.elements, at));
        sums->weights += entryOf(event.weightSquares, at);
        sums->gradients += entryOf(event.gradientSquares, at);
        sums->updates += entryOf(event.updateSquares, at);
        sums->lacksUpdates = sums->lacksUpdates || at >= event.updateSquares.size();
        sums->directions += entryOf(event.directionSquares, at);
        addCount(sums->active, entryOf(event.activeElements, at));
        widen(sums->expAvg, entryOf<double>(event.expAvgMin, at, INFINITY),
              entryOf<double>(event.expAvgMax, at, -INFINITY));
        widen(sums->expAvgSq, entryOf<double>(event.expAvgSqMin, at, INFINITY),
              entryOf<double>(event.expAvgSqMax, at, -INFINITY));
        addCount(sums->nonFinite[0], entryOf(event.nonFiniteWeights, at));
        addCount(sums->nonFinite[1], entryOf(event.nonFiniteGradients, at));
        addCount(sums->nonFinite[2], entryOf(event.nonFiniteMoments, at));
    }
}

void LayerHistory::dropAfter(Index step) {
    m_samples.erase(m_samples.upper_bound(step), m_samples.end());
    m_digests.erase(m_digests.upper_bound(step), m_digests.end());
}

std::vector<Index> LayerHistory::steps() const {
    std::vector<Index> steps;
    for (const auto& [step, sample] : m_samples)
        if (std::ranges::any_of(sample, &Sums::complete))
            steps.push_back(step);
    return steps;
}

std::vector<LayerSample> LayerHistory::layersAt(Index step) const {
    std::vector<LayerSample> layers;
    for (const Sums& sums : m_samples.at(step)) {
        if (!sums.complete())
            continue;
        LayerSample& layer = layers.emplace_back(LayerSample{.layer = m_names[static_cast<std::size_t>(sums.layer)],
                                                             .elements = sums.total,
                                                             .weightNorm = std::sqrt(sums.weights),
                                                             .gradientNorm = std::sqrt(sums.gradients),
                                                             .activeElements = sums.active,
                                                             .expAvgMin = endOfRange(sums.expAvg, 0),
                                                             .expAvgMax = endOfRange(sums.expAvg, 1),
                                                             .expAvgSqMin = endOfRange(sums.expAvgSq, 0),
                                                             .expAvgSqMax = endOfRange(sums.expAvgSq, 1),
                                                             .nonFiniteWeights = sums.nonFinite[0],
                                                             .nonFiniteGradients = sums.nonFinite[1],
                                                             .nonFiniteMoments = sums.nonFinite[2]});
        if (!sums.lacksUpdates)
            layer.updateNorm = std::sqrt(sums.updates);
        if (sums.active > 0)
            layer.updateRms = std::sqrt(sums.directions / static_cast<double>(sums.active));
    }
    return layers;
}

template <class Visit>
void LayerHistory::visitChanges(Index step, Visit visit) const {
    static const std::vector<Sums> none;
    const auto sample = m_samples.find(step);
    const std::vector<Sums>& earlier = sample == m_samples.begin() ? none : std::prev(sample)->second;
    auto before = earlier.begin();
    for (const Sums& now : sample->second) {
        before = std::find_if(before, earlier.end(), [&](const Sums& each) { return each.layer >= now.layer; });
        if (!now.complete())
            continue;
        std::pair<double, const char*> most{1, "nothing grew"};
        if (before != earlier.end() && before->layer == now.layer && before->complete())
            for (const auto& [then, squares, what] :
                 {std::tuple(before->weights, now.weights, "weights"),
                  {before->gradients, now.gradients, "gradient"},
                  {before->directions, now.directions, "update"},
                  {double{before->expAvgSq[1]}, now.expAvgSq[1], "largest variance"}})
                if (then > 0 && squares / then > most.first)
                    most = {squares / then, what};
        if (now.nonFinite[0] + now.nonFinite[1] + now.nonFinite[2] > 0)
            most = {INFINITY, now.nonFinite[0] > 0 ? "weights" : now.nonFinite[1] > 0 ? "gradient" : "moments"};
        visit(now, std::sqrt(most.first), most.second);
    }
}

const LayerHistory::Digest& LayerHistory::digestAt(Index step) const {
    const auto [entry, isNew] = m_digests.try_emplace(step);
    Digest& digest = entry->second;
    if (!isNew)
        return digest;
    digest.levels.resize(m_names.size());
    std::vector<UpdateSize> sizes;
    visitChanges(step, [&](const Sums& sums, double change, const char*) {
        digest.levels[static_cast<std::size_t>(sums.layer)] = static_cast<std::uint8_t>(health_level::of(change));
        digest.isNotable = digest.isNotable || sums.nonFinite[0] > 0 || sums.nonFinite[2] > 0;
        sizes.push_back(
            {{}, std::sqrt(sums.directions / static_cast<double>(std::max<Index>(1, sums.active))), sums.active});
    });
    digest.isNotable = digest.isNotable || std::ranges::any_of(findUpdateOutliers(sizes), &UpdateOutlier::isHigh);
    return digest;
}

std::vector<LayerSuspect> LayerHistory::changesFrom(Index step) const {
    std::vector<LayerSuspect> changes;
    const auto sample = m_samples.lower_bound(step);
    if (sample != m_samples.end())
        visitChanges(sample->first, [&](const Sums& sums, double change, const char* what) {
            changes.push_back({m_names[static_cast<std::size_t>(sums.layer)], change,
                               std::isinf(change) ? fmt::format("{} not finite at step {}", what, sample->first)
                               : sample == m_samples.begin() ? "no earlier sample"
                                                             : fmt::format("{} from step {} to {}", what,
                                                                           std::prev(sample)->first, sample->first)});
        });
    return changes;
}

RunLayersReply LayerHistory::upTo(Index step) const {
    RunLayersReply reply{.steps = steps()};
    auto sample = m_samples.upper_bound(step);
    if (sample == m_samples.begin())
        return reply;
    const auto completeIn = [](const auto& each) { return std::ranges::count_if(each->second, &Sums::complete); };
    if (--sample != m_samples.begin() && completeIn(sample) < completeIn(std::prev(sample)))
        --sample;
    reply.step = sample->first;
    reply.layers = layersAt(sample->first);
    for (const Sums& sums : sample->second)
        if (!sums.complete())
            reply.incomplete.push_back(m_names[static_cast<std::size_t>(sums.layer)]);
    return reply;
}

} // namespace shardscope
