#include "engine/runs/watch/layer_history.h"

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
    for (std::size_t at = 0; at < event.layers.size(); ++at) {
        const int layer = numberOf(event.layers[at]);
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
