#include "engine/runs/watch/layer_history.h"

#include "engine/analysis/doctor/layers.h"
#include "engine/support/file.h"

#include <algorithm>

namespace shardscope {
namespace {

constexpr std::size_t keptSamples = 64;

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
    // A rank's layers mostly follow one another, which saves looking them up.
    for (std::size_t next = 0; const std::string& layer : layers)
        next = 1 + (next < m_names.size() && m_names[next] == layer ? next : static_cast<std::size_t>(numberOf(layer)));
}

void LayerHistory::add(const LayersEvent& event, const std::array<Index, 4>& line) {
    order(event.layers);
    const auto sample = m_samples.try_emplace(event.step, SampleDigest{.step = event.step}).first;
    join(event, sumsAt(event.step));
    sample->second.lines.insert(sample->second.lines.end(), line.begin(), line.end());
    sample->second.levels.clear();
    if (const auto next = std::next(sample); next != m_samples.end())
        next->second.levels.clear();
}

std::vector<LayerHistory::Sums>& LayerHistory::sumsAt(Index step) const {
    if (const auto found = m_sums.find(step); found != m_sums.end())
        return found->second;
    std::vector<Sums> sample;
    for (std::span<const Index> line = m_samples.at(step).lines; !line.empty(); line = line.subspan(4)) {
        const fs::path file = m_run.rankFile(static_cast<int>(line[0]), static_cast<int>(line[1]), "layers.jsonl");
        const std::vector<Event> events =
            parseEvents(FileHandle::openToRead(file).readAt(line[2], std::min(line[3], defaultFileLimit))).events;
        const auto* event = events.empty() ? nullptr : std::get_if<LayersEvent>(&events.front().body);
        if (!event || event->step != step)
            fail("{} has been rewritten; delete the run's layers-index.json, and open the run again", file.string());
        join(*event, sample);
    }
    return m_sums[step] = std::move(sample);
}

void LayerHistory::join(const LayersEvent& event, std::vector<Sums>& sample) const {
    sample.reserve(std::max(sample.size(), event.layers.size()));
    int layer = -1;
    for (std::size_t at = 0; at < event.layers.size(); ++at) {
        if (const auto next = static_cast<std::size_t>(layer) + 1;
            next < m_names.size() && m_names[next] == event.layers[at])
            ++layer;
        else if (const auto found = m_numbers.find(event.layers[at]); found != m_numbers.end())
            layer = found->second;
        else
            continue;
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
    m_sums.erase(m_sums.upper_bound(step), m_sums.end());
}

void LayerHistory::settleBefore(Index step) {
    while (m_sums.size() > keptSamples && std::next(m_sums.begin())->first < step) {
        // A digest needs the sample before it, too.
        const Index oldest = m_sums.begin()->first;
        digestAt(oldest);
        digestAt(m_samples.upper_bound(oldest)->first);
        m_sums.erase(m_sums.begin(), m_sums.upper_bound(oldest));
    }
}

void LayerHistory::restore(LayerIndex index) {
    const std::vector<std::string> known = std::move(m_names);
    *this = LayerHistory(m_run);
    for (const std::string& layer : index.layers) {
        m_numbers.emplace(layer, static_cast<int>(m_names.size()));
        m_names.push_back(layer);
    }
    order(known);
    for (SampleDigest& sample : index.samples)
        m_samples[sample.step] = std::move(sample);
}

void LayerHistory::store(LayerIndex& index) const {
    index.layers = m_names;
    for (const auto& [step, sample] : m_samples)
        index.samples.push_back(digestAt(step));
}

std::vector<Index> LayerHistory::steps() const {
    std::vector<Index> steps;
    for (const auto& [step, sample] : m_samples)
        if (digestAt(step).completeLayers > 0)
            steps.push_back(step);
    return steps;
}

std::vector<LayerSample> LayerHistory::layersAt(Index step) const {
    std::vector<LayerSample> layers;
    for (const Sums& sums : sumsAt(step)) {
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
    const std::vector<Sums>& earlier = sample == m_samples.begin() ? none : sumsAt(std::prev(sample)->first);
    auto before = earlier.begin();
    for (const Sums& now : sumsAt(step)) {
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

const SampleDigest& LayerHistory::digestAt(Index step) const {
    SampleDigest& digest = m_samples.at(step);
    if (!digest.levels.empty())
        return digest;
    digest = {.step = step, .lines = std::move(digest.lines)};
    std::string levels(m_names.size(), '0');
    std::vector<UpdateSize> sizes;
    std::vector<int> layers;
    visitChanges(step, [&](const Sums& sums, double change, const char*) {
        levels[static_cast<std::size_t>(sums.layer)] = static_cast<char>('0' + health_level::of(change));
        digest.nonFinite = digest.nonFinite || sums.nonFinite[0] > 0 || sums.nonFinite[2] > 0;
        layers.push_back(sums.layer);
        sizes.push_back(
            {{}, std::sqrt(sums.directions / static_cast<double>(std::max<Index>(1, sums.active))), sums.active});
    });
    for (const UpdateOutlier& outlier : findUpdateOutliers(sizes))
        if (outlier.isHigh)
            digest.outliers.push_back(layers[outlier.layer]);
    digest.completeLayers = static_cast<int>(layers.size());
    digest.levels = std::move(levels);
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
    const auto completeIn = [this](const auto& each) { return digestAt(each->first).completeLayers; };
    if (--sample != m_samples.begin() && completeIn(sample) < completeIn(std::prev(sample)))
        --sample;
    reply.step = sample->first;
    reply.layers = layersAt(sample->first);
    for (const Sums& sums : sumsAt(sample->first))
        if (!sums.complete())
            reply.incomplete.push_back(m_names[static_cast<std::size_t>(sums.layer)]);
    return reply;
}

} // namespace shardscope
