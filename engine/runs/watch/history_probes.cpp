// This is the part of RunHistory that reads a watched script's anomalies and samples of layers.

#include "engine/runs/watch/history.h"

#include <algorithm>

namespace shardscope {
namespace {

constexpr std::size_t mostAnomalies = 1'000'000;
/// Samples of up to this size are read quickly without an index.
constexpr Index fewSampleBytes = 8 << 20;

} // namespace

bool RunHistory::isVoid(const Event& event) const {
    const Index step = std::visit([](const auto& body) { return body.step; }, event.body);
    return std::ranges::any_of(m_restarts, [&](const auto& at) { return event.time < at.first && step > at.second; });
}

void RunHistory::readAnomalies(Task& task) {
    for (int rank = 0; rank < std::ssize(m_probeTails); ++rank)
        for (EventTail& tail = m_probeTails[static_cast<std::size_t>(rank)].anomalies; tail.hasMore();
             task.checkCancelled())
            for (const Event& event : tail.read())
                if (const auto* anomaly = std::get_if<AnomalyEvent>(&event.body);
                    anomaly && !isVoid(event) && anomalies.size() < mostAnomalies)
                    anomalies.emplace(anomaly->step, RankAnomaly{rank, *anomaly});
}

void RunHistory::resumeFromIndex() {
    LayerIndex index = *std::exchange(m_index, std::nullopt);
    for (std::size_t rank = 0; rank < std::min(m_probeTails.size(), index.offsets.size()); ++rank)
        m_probeTails[rank].layers.seek(index.offsets[rank]);
    const auto known = static_cast<std::size_t>(index.restarts);
    layers.restore(std::move(index));
    for (std::size_t later = known; later < m_restarts.size(); ++later)
        layers.dropAfter(m_restarts[later].second);
}

void RunHistory::writeIndex() {
    LayerIndex index{.attempt = m_attempt.number, .started = m_attempt.started, .restarts = std::ssize(m_restarts)};
    for (const ProbeTails& tails : m_probeTails)
        index.offsets.push_back(tails.layers.position());
    layers.store(index);
    writeLayerIndex(m_run, index);
    m_unindexedBytes = 0;
}

void RunHistory::readSamples(Task& task) {
    if (m_index && m_index->attempt > m_attempt.number)
        return;
    if (m_index && m_index->attempt == m_attempt.number)
        resumeFromIndex();
    // The rank that is furthest behind is read next, so that only a few samples are open at a time.
    std::multimap<Index, std::size_t> behind;
    Index total = 0;
    for (std::size_t rank = 0; rank < m_probeTails.size(); ++rank) {
        EventTail& tail = m_probeTails[rank].layers;
        const Index before = tail.position();
        tail.skipToLast(std::max(m_layerBytes / m_attempt.ranks, Index{64} << 10));
        m_lacksSamples = m_lacksSamples || tail.position() != before;
        if (const Index unread = tail.unread(); unread > 0) {
            behind.emplace(m_probeTails[rank].lastSample, rank);
            total += unread;
        }
    }
    const bool slow = total > 4 * fewSampleBytes;
    if (slow)
        task.begin("Reading the layers' samples", total);
    while (!behind.empty()) {
        const std::size_t rank = behind.extract(behind.begin()).mapped();
        ProbeTails& tails = m_probeTails[rank];
        const Index before = tails.layers.position();
        for (const auto& [event, offset, bytes] : tails.layers.readLocated())
            if (const auto* sample = std::get_if<LayersEvent>(&event.body); sample && !isVoid(event)) {
                layers.add(*sample, {m_attempt.number, static_cast<Index>(rank), offset, bytes});
                tails.lastSample = sample->step;
            }
        if (tails.layers.hasMore())
            behind.emplace(tails.lastSample, rank);
        layers.settleBefore(behind.empty() ? tails.lastSample : behind.begin()->first);
        m_unindexedBytes += tails.layers.position() - before;
        slow ? task.advance(tails.layers.position() - before) : task.checkCancelled();
    }
    if (m_unindexedBytes > fewSampleBytes && !m_lacksSamples)
        writeIndex();
}

} // namespace shardscope
