#include "engine/runs/health/health.h"

#include "engine/analysis/doctor/doctor.h"
#include "engine/analysis/values/damage.h"
#include "engine/formats/open.h"
#include "engine/formats/series.h"
#include "engine/runs/watch/alerts.h"
#include "engine/support/text.h"

#include <map>
#include <set>

namespace shardscope {
namespace {

constexpr std::size_t mostSuspects = 200;

/// Paints spans of steps into a map, where the worst level of a cell stays.
class MapPainter {
public:
    MapPainter(Index first, Index last, int buckets)
        : m_map{.firstStep = first, .stepsPerColumn = ceilDiv(last - first + 1, std::min(buckets, 2000))} {
        m_map.columns = static_cast<int>(ceilDiv(last - first + 1, m_map.stepsPerColumn));
    }

    std::size_t rowOf(const std::string& layer) {
        const auto [entry, isNew] = m_rows.try_emplace(layer, m_map.layers.size());
        if (isNew) {
            m_map.layers.push_back(layer);
            m_map.cells.append(static_cast<std::size_t>(m_map.columns), '0');
        }
        return entry->second;
    }

    /// A checkpoint may have a wrapper's prefix that the live model's names lack.
    std::size_t rowOfSaved(const std::string& layer) {
        for (std::size_t begin = 0;;) {
            if (const auto found = m_rows.find(layer.substr(begin));
                found != m_rows.end() && found->second < m_liveRows)
                return found->second;
            if (begin = layer.find('.', begin) + 1; begin == 0)
                break;
        }
        return rowOf(layer);
    }

    void endLiveRows() { m_liveRows = m_rows.size(); }

    /// Returns the columns of the steps after `after` up to `last`.
    std::pair<Index, Index> columnsOf(Index after, Index last) const {
        if (last < m_map.firstStep)
            return {};
        return {std::max<Index>(0, after + 1 - m_map.firstStep) / m_map.stepsPerColumn,
                std::min<Index>(m_map.columns, (last - m_map.firstStep) / m_map.stepsPerColumn + 1)};
    }

    void paint(std::size_t row, std::pair<Index, Index> columns, int level) {
        char* cells = m_map.cells.data() + row * static_cast<std::size_t>(m_map.columns);
        for (Index column = columns.first; column < columns.second; ++column)
            cells[column] = std::max(cells[column], static_cast<char>('0' + level));
    }

    HealthMap take() { return std::move(m_map); }

private:
    HealthMap m_map;
    std::map<std::string, std::size_t> m_rows;
    std::size_t m_liveRows = 0;
};

void paintLive(const RunHistory& history, MapPainter& painter) {
    for (const std::string& layer : history.layers.names())
        painter.rowOf(layer);
    Index before = 0;
    for (const Index step : history.layers.steps()) {
        if (const auto columns = painter.columnsOf(before == 0 ? step - 1 : before, step);
            columns.first < columns.second)
            for (std::size_t row = 0; const char level : history.layers.digestAt(step).levels)
                painter.paint(row++, columns, level - '0');
        before = step;
    }
    for (const auto& [step, anomaly] : history.anomalies)
        painter.paint(painter.rowOf(anomaly.event.layer), painter.columnsOf(step - 1, step),
                      health_level::of(anomaly.event.ratio));
    painter.endLiveRows();
}

void paintSaved(const std::vector<ExaminedCheckpoint>& series, MapPainter& painter) {
    for (std::size_t at = 0; at < series.size(); ++at) {
        const auto& [checkpoint, health, changes] = series[at];
        if (!health)
            continue;
        const auto columns = painter.columnsOf(at > 0 ? series[at - 1].checkpoint.step : 0, checkpoint.step);
        for (const LayerStatistics& layer : health->layers)
            painter.paint(painter.rowOfSaved(layer.layer), columns,
                          layer.nonFinite > 0 ? health_level::notFinite : health_level::calm);
        for (const LayerChange& change : *changes)
            painter.paint(painter.rowOfSaved(change.layer), columns, health_level::of(change.score));
    }
}

/// Keeps the strongest evidence against each layer.
class Suspects {
public:
    void add(LayerSuspect suspect) {
        const auto known = std::ranges::find_if(m_layers, [&](const LayerSuspect& each) {
            return suspect.layer == each.layer || (m_hasLive && suspect.layer.ends_with('.' + each.layer));
        });
        if (known == m_layers.end())
            m_layers.push_back(std::move(suspect));
        else if (!known->isOrigin && (suspect.isOrigin || suspect.change > known->change))
            *known = {known->layer, suspect.change, suspect.evidence, suspect.isOrigin};
    }

    void addLive(const RunHistory& history, Index step, const std::string& origin) {
        for (LayerSuspect& suspect : history.layers.changesFrom(step))
            m_layers.push_back(std::move(suspect));
        for (auto [each, end] = history.anomalies.equal_range(step); each != end; ++each) {
            const AnomalyEvent& event = each->second.event;
            add({event.layer, event.ratio,
                 fmt::format("{} {}", nameOf(event.probe),
                             std::isfinite(event.ratio) ? "against its peak" : "not finite"),
                 event.layer == origin});
        }
        m_hasLive = !m_layers.empty();
    }

    void addSaved(const ExaminedCheckpoint& after) {
        for (const LayerChange& change : *after.changes)
            if (std::isfinite(change.score))
                add({change.layer, change.score, "saved values, beyond its habit"});
        for (const LayerStatistics& layer : after.health->layers)
            if (layer.nonFinite > 0)
                add({layer.layer, INFINITY, fmt::format("{} not finite", counted(layer.nonFinite, "saved value"))});
    }

    std::vector<LayerSuspect> ranked() {
        std::ranges::stable_sort(m_layers, std::greater(),
                                 [](const LayerSuspect& each) { return std::pair(each.isOrigin, each.change); });
        m_layers.resize(std::min(m_layers.size(), mostSuspects));
        return std::move(m_layers);
    }

private:
    std::vector<LayerSuspect> m_layers;
    bool m_hasLive = false;
};

/// A click is only as exact as a pixel, so it goes to the most notable step within its reach.
Index notableStepNear(Index step, Index reach, const std::vector<Alert>& alerts, const RunHistory* history) {
    const auto distance = [&](const Alert& alert) { return std::abs(alert.step - step); };
    if (const auto nearest = std::ranges::min_element(alerts, {}, distance);
        nearest != alerts.end() && distance(*nearest) <= reach)
        return nearest->step;
    if (!history)
        return step;
    const Series& loss = history->seriesOf("loss");
    const auto begin = std::ranges::lower_bound(loss.steps(), step - reach) - loss.steps().begin();
    const auto end = std::ranges::upper_bound(loss.steps(), step + reach) - loss.steps().begin();
    const auto highest = std::max_element(loss.values().begin() + begin, loss.values().begin() + end);
    return begin == end ? step : loss.steps()[static_cast<std::size_t>(highest - loss.values().begin())];
}

/// Nearly every embedding has rows that no batch has used, and no earlier checkpoint is better.
bool isTrouble(const Finding& finding) {
    return finding.severity != Severity::Note && finding.code != "rows_without_gradient";
}

Incident incidentAt(Index step, const HealthReply& reply, const std::vector<ExaminedCheckpoint>& series,
                    const RunHistory* history) {
    Incident incident{.step = step};
    std::string origin;
    Index lastCalm = step - 1;
    for (const Alert& alert : reply.status ? reply.status->alerts : std::vector<Alert>())
        if (alert.step == step) {
            incident.findings.push_back(alert);
            origin = origin.empty() ? alert.layer : origin;
            lastCalm = std::min(lastCalm, alert.lastCalmStep());
        }
    Suspects suspects;
    if (history)
        suspects.addLive(*history, step, origin);
    for (const ExaminedCheckpoint& each : series)
        if (each.checkpoint.step <= lastCalm && each.checkpoint.damage.empty()) {
            incident.before = each.checkpoint;
        } else if (each.checkpoint.step >= step && !incident.after) {
            incident.after = each.checkpoint;
            if (!each.health)
                continue;
            suspects.addSaved(each);
            std::ranges::copy_if(each.health->findings, std::back_inserter(incident.findings), isTrouble);
        }
    incident.layers = suspects.ranked();
    return incident;
}

std::vector<RunCheckpoint> checkpointsOfSeries(const std::string& folder, const OpenFunction& open) {
    std::vector<RunCheckpoint> checkpoints;
    for (const fs::path& path : listCheckpoints(folder)) {
        RunCheckpoint& own = checkpoints.emplace_back(RunCheckpoint{.path = path});
        const std::optional<Index> named = numberInName(path.filename().string());
        own.step = named.value_or(std::ssize(checkpoints));
        // Opening each of many large checkpoints is slow, and a name such as "checkpoint-500" tells the step.
        if (!named || !countsSteps(path.filename()))
            own.damage = damageIn(false, [&] { own.step = open({.path = path})->state.step.value_or(own.step); });
    }
    std::ranges::stable_sort(checkpoints, {}, &RunCheckpoint::step);
    return checkpoints;
}

/// A finding is an alert where it begins, and not again in each checkpoint that still has it.
void addDoctorsFindings(const std::vector<ExaminedCheckpoint>& series, HealthReply& reply) {
    std::set<std::string> lasting;
    for (const auto& [checkpoint, health, changes] : series) {
        reply.checkpoints.push_back(checkpoint);
        reply.lastStep = std::max(reply.lastStep, checkpoint.step);
        reply.unexamined += health ? 0 : 1;
        const std::set<std::string> before = std::exchange(lasting, {});
        for (Finding finding : health ? health->findings : std::vector<Finding>()) {
            const std::string layer(finding.tensors.empty() ? "" : layerOf(finding.tensors.front()));
            // One sudden change brings on others, in other layers.
            const std::string trouble = finding.code + (finding.code == suddenChangeCode ? "" : layer);
            lasting.insert(trouble);
            finding.message = fmt::format("in {}, {}", fs::path(checkpoint.path).filename().string(), finding.message);
            if (isTrouble(finding) && !before.contains(trouble))
                reply.alerts.push_back({std::move(finding), checkpoint.step, layer});
        }
    }
    std::ranges::stable_sort(reply.alerts, {}, &Alert::step);
}

} // namespace

HealthReply reportOnHealth(const HealthRequest& request, const OpenFunction& open, Task& task) {
    requireSensible(request.window);
    HealthReply reply;
    std::vector<RunCheckpoint> checkpoints;
    if (request.run.empty()) {
        checkpoints = checkpointsOfSeries(request.series, open);
    } else {
        RunReport report = reportOnRun(request.run, request.window, task, std::vector<std::string>());
        if (const auto loss = std::ranges::find(report.curves, "loss", &Curve::name); loss != report.curves.end())
            reply.loss = std::move(*loss);
        reply.lastStep = report.status.step;
        reply.alerts = report.status.alerts;
        reply.status = std::move(report.status);
        checkpoints = std::move(report.checkpoints);
    }
    const std::vector<ExaminedCheckpoint> series = examineSeries(checkpoints, request.examine, open, task);
    addDoctorsFindings(series, reply);
    reply.verdict = verdictOn(reply.status, reply.alerts, reply.checkpoints, reply.unexamined == 0);

    const Index first = std::clamp<Index>(request.window.first.value_or(0), 0, reply.lastStep);
    MapPainter painter(first, std::clamp(request.window.last.value_or(reply.lastStep), first, reply.lastStep),
                       request.window.buckets);
    const auto draw = [&](const RunHistory* history) {
        if (history)
            paintLive(*history, painter);
        paintSaved(series, painter);
        const Index reach = std::clamp<Index>(request.reach, 0, reply.lastStep);
        if (request.step)
            reply.incident = incidentAt(
                notableStepNear(std::clamp<Index>(*request.step, 0, reply.lastStep), reach, reply.alerts, history),
                reply, series, history);
        else if (reply.verdict.step)
            reply.incident = incidentAt(*reply.verdict.step, reply, series, history);
    };
    if (reply.status && !reply.status->foreign)
        withHistory(request.run, task, [&](const RunHistory& history) { draw(&history); });
    else
        draw(nullptr);
    reply.map = painter.take();
    return reply;
}

} // namespace shardscope
