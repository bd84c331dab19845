#include "engine/runs/watch/run_list.h"

#include "engine/runs/folder/event_file.h"
#include "engine/runs/watch/foreign_run.h"
#include "engine/runs/watch/history.h"
#include "engine/runs/watch/status.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <set>

namespace shardscope {
namespace {

constexpr std::size_t mostRuns = 10'000;
constexpr std::size_t mostKeys = 40;
constexpr Index nearEnd = 256 << 10;

struct Holding {
    std::vector<fs::path> runs;
    /// The folder has checkpoints that belong to no run below it.
    bool hasLooseCheckpoints = false;
};

/// These folders hold one kind of a run's scalars, or all of them for each of its launches.
bool isPartOfARun(const fs::path& folder) {
    static const RE2 pattern(R"((?i)train(ing)?|eval(uation)?|val(id|idation)?|test|tensorboard|tb|tb_logs|logs?)");
    return RE2::FullMatch(folder.filename().string(), pattern);
}

Holding holdingOf(const fs::path& folder, int depth) {
    std::vector<fs::path> folders;
    bool hasScalars = false;
    Holding holding;
    std::error_code error;
    if (fs::is_directory(folder / "attempts/1", error))
        return {{folder}};
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end && folders.size() < mostRuns;
         entry.increment(error)) {
        const std::string name = entry->path().filename();
        if (std::error_code ignored; !entry->is_directory(ignored))
            hasScalars = hasScalars || name.find("tfevents") != name.npos || name == "trainer_state.json";
        else if (isNamedAsCheckpoint(name))
            holding.hasLooseCheckpoints = true;
        else if (!name.starts_with('.') && depth < 3)
            folders.push_back(entry->path());
    }
    if (hasScalars || (holding.hasLooseCheckpoints && ForeignRun::hasScalars(folder)))
        return {{folder}};
    std::ranges::sort(folders, naturalLess, [](const fs::path& path) { return path.string(); });
    for (const fs::path& below : folders) {
        Holding own = holdingOf(below, depth + 1);
        holding.hasLooseCheckpoints = holding.hasLooseCheckpoints || own.hasLooseCheckpoints;
        std::ranges::move(own.runs, std::back_inserter(holding.runs));
    }
    const auto isOurs = [](const fs::path& run) { return fs::is_directory(run / "attempts/1"); };
    const bool isOne =
        std::ranges::all_of(holding.runs,
                            [&](const fs::path& run) { return run.parent_path() == folder && isPartOfARun(run); }) ||
        (holding.runs.size() == 1) ||
        (holding.hasLooseCheckpoints && std::ranges::all_of(holding.runs, [&](const fs::path& run) {
             return isPartOfARun(*run.lexically_relative(folder).begin());
         }));
    if (!holding.runs.empty() && isOne && std::ranges::none_of(holding.runs, isOurs))
        return {{folder}};
    return holding;
}

Json settingsOfOurs(const RunFolder& run, RunStatus& status) {
    status = briefStatusOf(run);
    const Attempt attempt = run.attempt(status.attempt);
    const fs::path events = run.eventFile(attempt.number, 0);
    constexpr Index anyStep = std::numeric_limits<Index>::max();
    if (attempt.script) {
        for (const Event& event : parseEvents(tailOfFile(events, nearEnd)).events)
            if (const auto* scalars = std::get_if<ScalarsEvent>(&event.body))
                if (const auto at = std::ranges::find(scalars->names, "val_loss") - scalars->names.begin();
                    at < std::ssize(scalars->names) && at < std::ssize(scalars->values))
                    status.valLoss = scalars->values[static_cast<std::size_t>(at)];
    } else if (const auto validation = findLast<ValidationEvent>(events, anyStep, 4 << 20)) {
        status.valLoss = validation->loss;
    }
    status.rankStatus.clear();
    status.alerts.clear();
    return settingsOf(attempt, status);
}

Json settingsOfForeign(const fs::path& folder, RunStatus& status, Task& task) {
    ForeignRun run(folder, nearEnd);
    run.updateScalars(task);
    const RunReport report = run.report({.buckets = 1}, std::vector<std::string>());
    status = report.status;
    status.alerts.clear();
    if (const auto trouble = std::ranges::find(report.log, Severity::Warning, &LogLine::severity);
        report.curves.empty() && report.tags.empty() && trouble != report.log.end())
        refuse("{}", trouble->message);
    return report.settings;
}

} // namespace

std::vector<fs::path> runsIn(const fs::path& folder) {
    std::vector<fs::path> runs = holdingOf(folder, 0).runs;
    return runs == std::vector{folder} ? std::vector<fs::path>() : runs;
}

RunsReply listRuns(const fs::path& given, Task& task) {
    const fs::path folder = RunFolder(given).path();
    const std::vector<fs::path> runs = holdingOf(folder, 0).runs;
    if (runs.empty() || runs.size() > mostRuns)
        refuse("{} holds {}", folder.string(), runs.empty() ? "no run" : fmt::format("more than {} runs", mostRuns));
    RunsReply reply{.folder = folder, .runs = std::vector<RunRow>(runs.size())};
    std::vector<Json> settings(runs.size());
    parallelFor(std::ssize(runs), [&](Index number, int) {
        const auto at = static_cast<std::size_t>(number);
        RunRow& row = reply.runs[at];
        row.name = runs[at] == folder ? folder.filename() : runs[at].lexically_relative(folder);
        try {
            settings[at] = fs::is_directory(runs[at] / "attempts/1") ? settingsOfOurs(RunFolder(runs[at]), row.status)
                                                                     : settingsOfForeign(runs[at], row.status, task);
        } catch (const std::runtime_error& error) {
            row.error = error.what();
        }
        row.status.path = runs[at];
        task.checkCancelled();
    });
    // A run without any settings says nothing about which of them differ.
    std::vector<const Json*> known;
    std::set<std::string, decltype(&naturalLess)> keys(naturalLess);
    for (const Json& own : settings)
        if (own.isObject() && !own.object().empty()) {
            known.push_back(&own);
            for (const auto& [key, value] : own.object())
                keys.insert(key);
        }
    for (const std::string& key : keys)
        if (std::ranges::any_of(known, [&](const Json* own) { return !((*own)[key] == (*known[0])[key]); }))
            reply.keys.push_back(key);
    // A key that was given two values tells more than one that some runs only lack.
    std::ranges::stable_partition(reply.keys, [&](const std::string& key) {
        const Json& first =
            (**std::ranges::find_if(known, [&](const Json* own) { return !(*own)[key].isNull(); }))[key];
        return std::ranges::any_of(known,
                                   [&](const Json* own) { return !(*own)[key].isNull() && !((*own)[key] == first); });
    });
    reply.keys.resize(std::min(reply.keys.size(), mostKeys));
    for (std::size_t at = 0; at < runs.size(); ++at)
        for (const std::string& key : reply.keys)
            reply.runs[at].values.push_back(settings[at][key]);
    return reply;
}

} // namespace shardscope
