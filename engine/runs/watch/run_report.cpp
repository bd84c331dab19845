#include "engine/runs/config/config_document.h"
#include "engine/runs/watch/alerts.h"
#include "engine/runs/watch/compression.h"
#include "engine/runs/watch/foreign_run.h"
#include "engine/runs/watch/run_list.h"
#include "engine/runs/watch/run_reader.h"
#include "engine/runs/watch/status.h"
#include "engine/support/text.h"

#include <algorithm>
#include <list>

namespace shardscope {
namespace {

constexpr std::size_t keptRuns = 12;

/// Brings the folder's reader up to date and calls `use` with it, which no other thread does meanwhile.
template <class Reader, class Use>
auto withReader(const fs::path& folder, Task& task, Use use) {
    struct Entry {
        explicit Entry(const fs::path& path) : folder(path), reader(path) {}
        fs::path folder;
        Reader reader;
        std::mutex mutex;
    };
    static std::mutex mutex;
    static std::list<std::shared_ptr<Entry>> recent;
    std::unique_lock listLock(mutex);
    const auto found = std::ranges::find(recent, folder, &Entry::folder);
    const std::shared_ptr<Entry> entry = found != recent.end() ? *found : std::make_shared<Entry>(folder);
    recent.remove(entry);
    recent.push_front(entry);
    recent.resize(std::min(recent.size(), keptRuns));
    listLock.unlock();

    const std::scoped_lock lock(entry->mutex);
    entry->reader.update(task);
    return use(std::as_const(entry->reader));
}

RankUsage loadOf(int rank, const RankHistory& history) {
    RankUsage load{.rank = rank, .device = history.device, .memory = history.memory};
    const auto count = static_cast<double>(history.recentSteps.size());
    for (const StepEvent& step : history.recentSteps) {
        load.compute += step.compute / count;
        load.communication += step.communication / count;
        load.waiting += step.waiting / count;
        load.data += step.data.value_or(0) / count;
        load.forward += step.forward.value_or(0) / count;
        load.backward += step.backward.value_or(0) / count;
        load.optimizer += step.optimizer.value_or(0) / count;
    }
    return load;
}

bool isPlotted(std::string_view name) {
    return name.starts_with("device_memory/") || name.starts_with("tag/") || name.find('/') == std::string_view::npos;
}

/// Adds what the folder of a script's checkpoints shows.
void addScriptsOwnFiles(const RunReader& reader, const StepWindow& window, const WantedTags& tags, RunReport& report) {
    RunStatus& status = report.status;
    if (reader.scalars && !status.watched) {
        RunReport other = reader.scalars->report(window, tags);
        if (other.status.step > 0 && !other.status.countsSamples) {
            report.curves = std::move(other.curves);
            report.tags = std::move(other.tags);
            report.totals = std::move(other.totals);
            status.alerts = std::move(other.status.alerts);
            for (Alert& alert : status.alerts)
                alert.attempt = status.attempt;
            status.step = other.status.step;
            status.steps = other.status.steps;
            status.loss = other.status.loss;
            status.valLoss = other.status.valLoss;
        }
    }
    // What the script saved on request may lie outside that folder.
    std::map<std::string, RunCheckpoint> byPath;
    for (const RunCheckpoint& checkpoint : report.checkpoints)
        byPath[fs::weakly_canonical(checkpoint.path)] = checkpoint;
    report.checkpoints.clear();
    for (const CheckpointWatch::Verdict& verdict : reader.checkpoints.verdicts()) {
        byPath.erase(fs::weakly_canonical(verdict.checkpoint.path));
        report.checkpoints.push_back(verdict.checkpoint);
        if (!status.watched && verdict.checkpoint.damage.empty())
            status.step = std::max(status.step, verdict.checkpoint.step);
    }
    for (const auto& [path, checkpoint] : byPath)
        report.checkpoints.push_back(checkpoint);
    std::ranges::stable_sort(report.checkpoints, {}, &RunCheckpoint::step);
    report.log.insert(report.log.end(), reader.checkpoints.log().begin(), reader.checkpoints.log().end());
    std::ranges::stable_sort(report.log, {}, &LogLine::time);
    std::ranges::move(alertsOf(reader.checkpoints, status), std::back_inserter(status.alerts));
}

RunReport reportOf(const RunReader& reader, const RunStatus& status, const StepWindow& window, const WantedTags& tags) {
    const RunHistory& history = reader.history;
    const RunFolder& run = history.run();
    const Attempt& attempt = history.attempt();
    RunReport report{.status = status,
                     .resumes = history.resumes,
                     .compresses = history.config().optimizer.compresses(),
                     .prediction = attempt.script || history.config().model.family == ModelFamily::External
                                       ? std::nullopt
                                       : std::optional(history.prediction()),
                     .experts = history.experts,
                     .log = history.log(),
                     .output = tailOfOutput(run.outputFile(attempt.number), 16 << 10),
                     .settings = settingsOf(attempt, status),
                     .resume = specToResume(run.path(), attempt)};
    report.freezeStep = history.freezeStep();
    report.totals = {knotsOf(history.seriesOf("total/tokens")), knotsOf(history.seriesOf("total/seconds"))};
    for (const auto& [name, series] : history.series)
        if (isPlotted(name))
            addCurve(report, name, series, window, tags);
    for (const auto& [step, tag] : history.checkpointTags)
        if (const fs::path path = run.checkpoints() / tag; !tag.empty() && fs::exists(path))
            report.checkpoints.push_back({step, path.string()});
    if (const Series& losses = history.seriesOf("val_loss"); !losses.empty())
        report.status.valLoss = losses.values().back();
    // A script need not log its loss at every step.
    if (const Series& losses = history.seriesOf("loss"); attempt.script && !losses.empty())
        report.status.loss = losses.values().back();
    if (attempt.script)
        addScriptsOwnFiles(reader, window, tags, report);
    for (const RunCheckpoint& checkpoint : report.checkpoints)
        if (checkpoint.damage.empty())
            report.status.checkpoint = checkpoint.path;
    std::ranges::move(alertsOf(history), std::back_inserter(report.status.alerts));
    std::ranges::stable_sort(report.status.alerts, {}, &Alert::step);
    report.verdict = verdictOn(report.status, report.status.alerts, report.checkpoints, false);
    for (int rank = 0; const RankHistory& own : history.ranks)
        report.ranks.push_back(loadOf(rank++, own));
    return report;
}

} // namespace

Json settingsOf(const Attempt& attempt, const RunStatus& status) {
    Json settings = flattenConfig(attempt.config);
    if (status.ranks > 0)
        settings.set("ranks", attempt.ranks);
    if (!attempt.script || attempt.watched)
        settings.set("device", nameOf(attempt.device));
    if (!status.command.empty())
        settings.set("command", status.command);
    return settings;
}

void withHistory(const fs::path& folder, Task& task, const std::function<void(const RunHistory&)>& use) {
    withReader<RunReader>(RunFolder(folder).path(), task, [&](const RunReader& reader) { use(reader.history); });
}

RunReport reportOnRun(const fs::path& folder, const StepWindow& window, Task& task, const WantedTags& tags) {
    requireSensible(window);
    const RunFolder run(folder);
    if (run.attemptCount() == 0) {
        if (const std::vector<fs::path> runs = runsIn(run.path()); !runs.empty())
            refuse("{} holds {}, which `shardscope runs` lists; name one of them, such as {}", run.path().string(),
                   counted(std::ssize(runs), "run"), runs.front().string());
        return withReader<ForeignRun>(run.path(), task,
                                      [&](const ForeignRun& other) { return other.report(window, tags); });
    }
    // The status is read first, so that a run that has ended is shown with all of its events.
    const RunStatus status = briefStatusOf(run);
    return withReader<RunReader>(run.path(), task,
                                 [&](const RunReader& reader) { return reportOf(reader, status, window, tags); });
}

RunStatus fullStatusOf(const fs::path& folder, Task& task, bool again) {
    const RunFolder run(folder);
    if (again || run.attemptCount() == 0)
        return reportOnRun(folder, {.buckets = 1}, task, std::vector<std::string>()).status;
    const RunStatus status = briefStatusOf(run);
    RunReader reader(run.path(), true);
    reader.update(task);
    return reportOf(reader, status, {.buckets = 1}, std::vector<std::string>()).status;
}

RunLayersReply reportOnLayers(const RunLayersRequest& request, Task& task) {
    return withReader<RunReader>(RunFolder(request.run).path(), task, [&](const RunReader& reader) {
        return reader.history.layers.upTo(request.step.value_or(std::numeric_limits<Index>::max()));
    });
}

CompressionReport reportOnCompression(const CompressionRequest& request, Task& task) {
    requireSensible(request.window);
    const RunFolder run(request.run);
    RunStatus status = fullStatusOf(run.path(), task, true);
    CompressionReport report = withReader<RunReader>(
        run.path(), task, [&](const RunReader& reader) { return compressionOf(reader.history, request); });
    report.status = std::move(status);
    if (report.absence.empty())
        judgeCompression(run, request.window, report, task);
    return report;
}

} // namespace shardscope
