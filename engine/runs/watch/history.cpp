#include "engine/runs/watch/history.h"

#include "engine/runs/config/config_reader.h"
#include "engine/runs/config/prediction.h"
#include "engine/support/text.h"

#include <algorithm>
#include <cmath>

namespace shardscope {
namespace {

constexpr std::size_t recentStepCount = 50;
constexpr Index nearEndBytes = 256 << 10;
constexpr std::size_t mostSeries = 2000;

template <class... Handlers>
struct Overloaded : Handlers... {
    using Handlers::operator()...;
};

} // namespace

double totalNorm(const std::vector<float>& norms) {
    double sum = 0;
    for (const double norm : norms)
        sum += norm * norm;
    return std::sqrt(sum);
}

void RunHistory::update(Task& task) {
    // A folder that was deleted and used again is another run.
    const int count = m_run.lastAttempt().number;
    if (m_attempt.number > count ||
        (m_attempt.number > 0 && m_run.attempt(m_attempt.number).started != m_attempt.started))
        *this = RunHistory(m_run.path(), m_layerBytes);
    if (m_attempt.number == 0)
        m_index = readLayerIndex(m_run);
    // A script tells about itself some time after its attempt has begun.
    if (m_attempt.script && !m_attempt.watched && fs::exists(m_run.watchedFile(m_attempt.number)))
        adopt(m_run.attempt(m_attempt.number));
    readAttempt(task);
    while (m_attempt.number < count) {
        beginAttempt(m_attempt.number + 1);
        readAttempt(task);
    }
}

void RunHistory::adopt(Attempt attempt) {
    CheckedConfig checked = checkConfig(attempt.config, attempt.ranks, attempt.device);
    const bool isPredictable = !attempt.script && checked.config.model.family != ModelFamily::External &&
                               std::ranges::none_of(checked.findings, spoilsConfig);
    m_prediction = isPredictable ? predict(checked.config) : Prediction();
    m_attempt = std::move(attempt);
    m_config = std::move(checked.config);
    ranks.resize(static_cast<std::size_t>(m_attempt.ranks));
    m_tails.clear();
    m_probeTails.clear();
    m_restarts.clear();
    const int number = m_attempt.number;
    for (int rank = 0; rank < m_attempt.ranks && (!m_attempt.script || m_attempt.watched); ++rank) {
        m_tails.emplace_back(m_run.eventFile(number, rank));
        if (!m_attempt.script)
            continue;
        m_probeTails.push_back({EventTail(m_run.rankFile(number, rank, "layers.jsonl")),
                                EventTail(m_run.rankFile(number, rank, "anomalies.jsonl"))});
    }
}

void RunHistory::rewindTo(Index step) {
    for (auto& [name, values] : series)
        values.dropAfter(step);
    checkpointTags.erase(checkpointTags.upper_bound(step), checkpointTags.end());
    std::erase_if(resumes, [&](Index resumed) { return resumed >= step; });
    if (step > 0)
        resumes.push_back(step);
    if (freeze && freeze->step > step)
        freeze.reset();
    for (RankHistory& rank : ranks)
        std::erase_if(rank.compression, [&](const CompressionEvent& event) { return event.step > step; });
    layers.dropAfter(step);
    anomalies.erase(anomalies.upper_bound(step), anomalies.end());
    m_attemptsByStart.erase(m_attemptsByStart.upper_bound(step), m_attemptsByStart.end());
    m_attemptsByStart[step] = m_attempt.number;
    startStep = step;
}

std::optional<Index> RunHistory::freezeStep() const {
    // DeepSpeed's `freeze_step` also counts a step at start-up that updates nothing, and so does a script's own count.
    const bool countsOneMore =
        !m_attempt.script && m_config.optimizer.kind != OptimizerKind::ZeroOneAdam && m_config.optimizer.freezeStep > 1;
    return freeze ? std::optional(freeze->step + (countsOneMore ? 1 : 0)) : std::nullopt;
}

int RunHistory::attemptAt(Index step) const {
    const auto later = m_attemptsByStart.lower_bound(step);
    return later == m_attemptsByStart.begin() ? m_attempt.number : std::prev(later)->second;
}

void RunHistory::beginAttempt(int number) {
    const std::vector<LogLine> lines = log();
    m_log.assign(lines.begin(), lines.end());
    adopt(m_run.attempt(number));
    const Index step = m_attempt.resumeStep;
    // A script may resume from a checkpoint of its own choice, so its history stays until it starts.
    startStep.reset();
    if (!m_attempt.script)
        rewindTo(step);
    experts.reset();
    for (RankHistory& rank : ranks) {
        rank.recentSteps.clear();
        rank.memory.reset();
    }

    const auto addNote = [&](Severity severity, std::string message) {
        addLine({m_attempt.started, step, std::nullopt, severity, std::move(message)});
    };
    const std::string what = !m_attempt.script ? describe(m_config) + " on " + counted(m_attempt.ranks, "rank")
                             : m_attempt.script->command.empty() ? "a script that something else has launched"
                                                                 : m_attempt.script->command;
    addNote(Severity::Note, fmt::format("Attempt {}: {}{}", number, what,
                                        m_attempt.resume.empty() ? "" : ", from " + m_attempt.resume));
    for (const Finding& finding : m_attempt.findings)
        addNote(finding.severity, finding.message + (finding.advice.empty() ? "" : ". " + finding.advice));
}

void RunHistory::readAttempt(Task& task) {
    Index total = 0;
    for (std::size_t rank = 0; rank < m_tails.size(); ++rank) {
        if (rank >= detailedRanks)
            m_tails[rank].skipToLast(nearEndBytes);
        total += m_tails[rank].unread();
    }
    const bool slow = total > 16 << 20;
    if (slow)
        task.begin("Reading the run's events", total);
    for (int rank = 0; EventTail & tail : m_tails) {
        for (Index unread = tail.unread(); unread > 0;) {
            // Of the other ranks' steps, only the last are of use.
            const bool withSteps = rank == 0 || unread <= 2 * EventTail::blockBytes;
            for (const Event& event : tail.read(withSteps))
                add(rank, event);
            const Index done = std::min(unread, EventTail::blockBytes);
            unread -= done;
            slow ? task.advance(done) : task.checkCancelled();
        }
        ++rank;
    }
    // What a script's start replaces must be gone before its new samples come.
    if (startStep) {
        readAnomalies(task);
        readSamples(task);
    }
}

void RunHistory::addLine(LogLine line) {
    m_log.push_back(std::move(line));
    if (m_log.size() > maxLogLines)
        m_log.pop_front();
}

const Series& RunHistory::seriesOf(std::string_view name) const {
    static const Series none;
    const auto found = series.find(name);
    return found == series.end() ? none : found->second;
}

std::vector<LogLine> RunHistory::log() const {
    std::vector<LogLine> lines(m_log.begin(), m_log.end());
    std::ranges::stable_sort(lines, {}, &LogLine::time);
    for (int rank = 0; const EventTail& tail : m_tails) {
        if (tail.damagedLines() > 0)
            lines.push_back({lines.back().time, lines.back().step, rank, Severity::Warning,
                             fmt::format("{} of the event file cannot be read: {}",
                                         counted(tail.damagedLines(), "line"), tail.firstDamage())});
        ++rank;
    }
    return lines;
}

void RunHistory::add(int rank, const Event& event) {
    RankHistory& own = ranks[static_cast<std::size_t>(rank)];
    const auto say = [&](Index step, Severity severity, std::string message) {
        addLine({event.time, step, rank, severity, std::move(message)});
    };
    std::visit(
        Overloaded{
            [&](const StartEvent& start) {
                if (m_attempt.script && rank == 0) {
                    // The middle of the gap is safe from the differences between the hosts' clocks.
                    if (startStep)
                        m_restarts.emplace_back((m_lastEventTime + event.time) / 2, start.step);
                    rewindTo(start.step);
                    layers.order(start.tensors);
                }
                if (own.tensors != start.tensors)
                    own.compression.clear();
                own.device = start.device;
                own.tensors = start.tensors;
                own.elements = start.elements;
            },
            [&](const StepEvent& step) {
                own.recentSteps.push_back(step);
                if (own.recentSteps.size() > recentStepCount)
                    own.recentSteps.pop_front();
                if (rank == 0)
                    addStep(step);
            },
            [&](const ValidationEvent& validation) { series["val_loss"].append(validation.step, validation.loss); },
            [&](const MemoryEvent& memory) {
                own.memory = memory;
                if (m_attempt.script && rank == 0)
                    series["host_memory"].append(memory.step, static_cast<double>(memory.resident));
                if (memory.device && rank < detailedRanks)
                    series[fmt::format("device_memory/{}", rank)].append(memory.step,
                                                                         static_cast<double>(*memory.device));
            },
            [&](const CompressionEvent& compression) { addCompression(rank, compression); },
            [&](const VarianceEvent& variance) { series["variance"].append(variance.step, variance.norm); },
            [&](const FreezeEvent& frozen) {
                if (!std::exchange(freeze, frozen))
                    say(*freezeStep(), Severity::Note, "The variance is frozen");
            },
            [&](const ExpertEvent& load) {
                experts = load;
                series["balancing_loss"].append(load.step, load.balancingLoss);
            },
            [&](const CheckpointEvent& saved) {
                checkpointTags[saved.step] = saved.tag;
                if (rank == 0)
                    say(saved.step, Severity::Note,
                        fmt::format("Saved {} in {:.2f} s", saved.tag.empty() ? "a checkpoint" : saved.tag,
                                    saved.seconds));
            },
            [&](const ScalarsEvent& scalars) {
                if (rank == 0)
                    addScalars(scalars);
            },
            [](const LayersEvent&) {}, [](const AnomalyEvent&) {},
            [&](const LogEvent& line) { say(line.step, line.severity, line.message); },
            [&](const EndEvent& end) {
                if (end.state == RunState::Failed)
                    say(end.step, Severity::Error, end.message);
                else if (rank == 0)
                    say(end.step, Severity::Note,
                        end.state == RunState::Finished ? "Finished" : "Ended: " + end.message);
            }},
        event.body);
    if (rank == 0)
        m_lastEventTime = event.time;
}

void RunHistory::addScalars(const ScalarsEvent& scalars) {
    for (std::size_t at = 0; at < std::min(scalars.names.size(), scalars.values.size()); ++at) {
        const std::string& name = scalars.names[at];
        const std::string key =
            name == "loss" || name == "val_loss" || name == "grad_norm" || name == "loss_scale" ? name : "tag/" + name;
        if (series.size() < mostSeries || series.contains(key))
            series[key].append(scalars.step, scalars.values[at]);
    }
}

void RunHistory::addStep(const StepEvent& step) {
    const auto append = [&](const char* name, std::optional<double> value) {
        if (value)
            series[name].append(step.step, *value);
    };
    const auto perSecond = [&](std::optional<Index> count) {
        return count && step.seconds > 0 ? std::optional(static_cast<double>(*count) / step.seconds) : std::nullopt;
    };
    if (!m_attempt.script)
        addTraffic(step);
    append("loss", step.loss);
    append("lr", step.lr);
    append("grad_norm", step.gradNorm);
    append("loss_scale", step.lossScale);
    append("tokens_per_second", perSecond(m_attempt.script || step.tokens ? step.tokens : m_prediction.tokensPerStep));
    append("samples_per_second", perSecond(step.samples));
    if (m_config.optimizer.compresses() && !step.skipped)
        append(step.compressed ? "compressed/seconds" : "plain/seconds", step.seconds);
    // The steps before a run's first checkpoint to resume count as its own do, but took no time of its own.
    const auto accumulate = [&](const char* name, double amount, double before) {
        Series& total = series[name];
        total.append(step.step, (total.empty() ? before : total.values().back()) + amount);
    };
    accumulate("total/seconds", step.seconds, 0);
    if (const auto tokens = static_cast<double>(step.tokens.value_or(m_prediction.tokensPerStep)); tokens > 0)
        accumulate("total/tokens", tokens, tokens * static_cast<double>(step.step - 1));
}

void RunHistory::addTraffic(const StepEvent& step) {
    const auto append = [&](const char* name, double value) { series[name].append(step.step, value); };
    // Returns a series' last value, if it is of the step just before this one.
    const auto before = [&](std::string_view name) -> std::optional<double> {
        if (const Series& known = seriesOf(name); !known.empty() && known.steps().back() == step.step - 1)
            return known.values().back();
        return step.step == 1 ? std::optional(0.0) : std::nullopt;
    };
    const auto total = static_cast<double>(step.bytesSent);
    const std::optional<double> totalBefore = before("bytes_sent");
    if (totalBefore && total >= *totalBefore) {
        const double sent = total - *totalBefore;
        append("bytes_per_step", sent);
        if (m_config.optimizer.compresses() && !step.skipped) {
            append(step.compressed ? "compressed/bytes" : "plain/bytes", sent);
            append(step.compressed ? "compressed/compute" : "plain/compute", step.compute);
        }
    }
    if (m_config.optimizer.compresses()) {
        const double plain =
            step.compressed ? static_cast<double>(m_prediction.bytesPerStep) : total - totalBefore.value_or(total);
        append("bytes_uncompressed", before("bytes_uncompressed").value_or(total - plain) + plain);
    }
    append("bytes_sent", total);
}

void RunHistory::addCompression(int rank, const CompressionEvent& event) {
    std::vector<CompressionEvent>& kept = ranks[static_cast<std::size_t>(rank)].compression;
    while (!kept.empty() && (rank >= detailedRanks || kept.back().step >= event.step))
        kept.pop_back();
    kept.push_back(event);
    if (rank >= detailedRanks)
        return;
    series[fmt::format("worker_error/{}", rank)].append(event.step, totalNorm(event.workerError));
    series[fmt::format("server_error/{}", rank)].append(event.step, totalNorm(event.serverError));
    if (rank == 0 && event.cosine)
        series["cosine"].append(event.step, *event.cosine);
}

} // namespace shardscope
