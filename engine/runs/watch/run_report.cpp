#include "engine/runs/config/config_document.h"
#include "engine/runs/watch/compression.h"
#include "engine/runs/watch/foreign_run.h"
#include "engine/runs/watch/history.h"
#include "engine/runs/watch/status.h"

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
    }
    return load;
}

bool isPlotted(std::string_view name) {
    return name.starts_with("device_memory/") || name.find('/') == std::string_view::npos;
}

RunReport reportOf(const RunHistory& history, const RunStatus& status, const StepWindow& window) {
    const RunFolder& run = history.run();
    const Attempt& attempt = history.attempt();
    RunReport report{.status = status,
                     .resumes = history.resumes,
                     .compresses = history.config().optimizer.compresses(),
                     .prediction = history.prediction(),
                     .experts = history.experts,
                     .log = history.log(),
                     .output = tailOfFile(run.outputFile(attempt.number), 16 << 10),
                     .settings = flattenConfig(attempt.config),
                     .resume = specToResume(run.path(), attempt)};
    report.settings.set("ranks", attempt.ranks);
    report.settings.set("device", nameOf(attempt.device));
    if (history.freeze)
        report.freezeStep = history.freeze->step;
    for (const auto& [name, series] : history.series)
        if (isPlotted(name))
            report.curves.push_back(series.summarize(name, window));
    for (const auto& [step, tag] : history.checkpointTags)
        if (const fs::path path = run.checkpoints() / tag; fs::exists(path))
            report.checkpoints.push_back({step, path.string()});
    if (!report.checkpoints.empty())
        report.status.checkpoint = report.checkpoints.back().path;
    if (const Series& losses = history.seriesOf("val_loss"); !losses.empty())
        report.status.valLoss = losses.values().back();
    for (int rank = 0; const RankHistory& own : history.ranks)
        report.ranks.push_back(loadOf(rank++, own));
    return report;
}

} // namespace

RunReport reportOnRun(const fs::path& folder, const StepWindow& window, Task& task) {
    requireSensible(window);
    const RunFolder run(folder);
    if (run.attemptCount() == 0)
        return withReader<ForeignRun>(run.path(), task, [&](const ForeignRun& other) { return other.report(window); });
    // The status is read first, so that a run that has ended is shown with all of its events.
    const RunStatus status = briefStatusOf(run);
    return withReader<RunHistory>(run.path(), task,
                                  [&](const RunHistory& history) { return reportOf(history, status, window); });
}

CompressionReport reportOnCompression(const CompressionRequest& request, Task& task) {
    requireSensible(request.window);
    const RunFolder run(request.run);
    RunStatus status = briefStatusOf(run);
    CompressionReport report = withReader<RunHistory>(
        run.path(), task, [&](const RunHistory& history) { return compressionOf(history, request); });
    report.status = std::move(status);
    return report;
}

} // namespace shardscope
