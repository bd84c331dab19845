#include "engine/analysis/values/damage.h"
#include "engine/analysis/verify/verify.h"
#include "engine/formats/locate.h"
#include "engine/formats/open.h"
#include "engine/formats/series.h"
#include "engine/support/text.h"

#include <map>

namespace shardscope {
namespace {

struct Candidate {
    /// The name is relative to the save folder.
    std::string name;
    /// Each disk that has the checkpoint gives one place.
    std::vector<Location> places;
    std::optional<CheckpointVerdict> verdict;

    Index step() const { return (verdict && verdict->step ? verdict->step : numberInName(name)).value_or(-1); }
};

std::vector<Candidate> listCandidates(const LatestRequest& request) {
    std::vector<std::string> folders{request.folder};
    folders.insert(folders.end(), request.otherFolders.begin(), request.otherFolders.end());
    std::map<std::string, std::vector<Location>> places;
    for (const Location folder : folders) {
        if (!folder.exists())
            refuse("{} does not exist", folder.string());
        for (const Location& found : checkpointsIn(folder))
            places[fs::path(found.key()).lexically_relative(folder.key())].push_back(found);
    }
    std::vector<Candidate> candidates;
    for (auto& [name, paths] : places)
        candidates.push_back({name, std::move(paths)});
    return candidates;
}

CheckpointVerdict judge(const Candidate& candidate, bool deep, Task& task) {
    CheckpointVerdict verdict{.path = candidate.places.front().string()};
    try {
        OpenOptions options;
        for (const Location& other : std::span(candidate.places).subspan(1))
            options.otherFolders.push_back(other.string());
        const Layout layout = openCheckpoint(candidate.places.front(), options, task);
        verdict.format = layout.format;
        verdict.step = layout.state.step;
        verdict.topology = layout.topology;
        verdict.hasOptimizer = holdsOptimizer(layout);
        for (const File& file : layout.files)
            verdict.storedBytes += file.stamp.size;
        verdict.deep = deep && layout.whole();
        verdict.findings = verifyCheckpoint(layout, verdict.deep, task).findings;
        dropNewerCheckpointWarning(verdict.findings);
        if (layout.whole() && std::ranges::none_of(layout.tensors, &Tensor::bestWeights))
            verdict.reason = "it holds no weights, so it is only a part of a checkpoint";
    } catch (const Error& error) {
        if (error.kind() == Error::Kind::Cancelled)
            throw;
        verdict.findings = {unreadableCheckpoint(error.what())};
    }
    const auto errors = std::ranges::count(verdict.findings, Severity::Error, &Finding::severity);
    verdict.whole = errors == 0;
    if (errors > 0)
        verdict.reason =
            verdict.findings.front().message + (errors > 1 ? fmt::format(" (and {} more)", errors - 1) : "");
    return verdict;
}

/// A running trainer may prune a checkpoint at any time.
Index timeOf(const Candidate& candidate) try {
    return candidate.places.front().stamp().modifiedNs;
} catch (const Error&) {
    return 0;
}

void sortNewestFirst(std::vector<Candidate>& candidates) {
    std::ranges::sort(candidates, [](const Candidate& a, const Candidate& b) {
        if (a.step() != b.step())
            return a.step() > b.step();
        const Index timeOfA = timeOf(a);
        const Index timeOfB = timeOf(b);
        return timeOfA != timeOfB ? timeOfA > timeOfB : naturalLess(b.name, a.name);
    });
}

bool differOnlyInNumbers(const std::vector<Candidate>& candidates) {
    return std::ranges::all_of(
        candidates, [&](const Candidate& other) { return areOfOneSeries(other.name, candidates.front().name); });
}

/// Opens candidates in order until one is whole, and returns it or the end.
auto firstWhole(std::vector<Candidate>& candidates, Task& task) {
    return std::ranges::find_if(candidates, [&](Candidate& candidate) {
        if (!candidate.verdict)
            candidate.verdict = judge(candidate, false, task);
        return candidate.verdict->reason.empty();
    });
}

/// DeepSpeed resumes from the tag in this file unless it is given another.
std::optional<std::string> noteOnLatestFile(const Location& chosen) {
    const Location folder = chosen.name().empty() ? chosen.parent() : chosen;
    const Location file = folder.parent() / "latest";
    if (!file.isFile() || file.stamp().size > 4096)
        return std::nullopt;
    const std::string tag(trimmed(file.readText()));
    if (tag == folder.name())
        return std::nullopt;
    return fmt::format("{} names '{}', so give DeepSpeed's load_checkpoint the tag {}", file.string(), tag,
                       folder.name());
}

} // namespace

LatestReply findLatest(const LatestRequest& request, Task& task) {
    std::vector<Candidate> candidates = listCandidates(request);
    sortNewestFirst(candidates);
    // Names like global_step300 give the order without opening the older ones; names like slot0 and slot1 do not.
    const auto guess = firstWhole(candidates, task);
    const bool namesAreSteps = guess != candidates.end() && differOnlyInNumbers(candidates) && guess->verdict->step &&
                               guess->verdict->hasOptimizer && guess->verdict->step == numberInName(guess->name);
    if (request.all || !namesAreSteps) {
        for (Candidate& candidate : candidates)
            if (!candidate.verdict)
                candidate.verdict = judge(candidate, false, task);
        sortNewestFirst(candidates);
    }

    // A Trainer writes the weights first, so a save that died can look like a complete model.
    const bool needsOptimizer = std::ranges::any_of(candidates, [](const Candidate& candidate) {
        return candidate.verdict && candidate.verdict->reason.empty() && candidate.verdict->hasOptimizer;
    });
    LatestReply reply;
    for (Candidate& candidate : candidates) {
        if (!candidate.verdict || (request.deep && candidate.verdict->whole))
            candidate.verdict = judge(candidate, request.deep, task);
        CheckpointVerdict& verdict = reply.checkpoints.emplace_back(*candidate.verdict);
        if (verdict.whole && needsOptimizer && !verdict.hasOptimizer)
            verdict.reason = "it holds weights alone, and others hold optimizer state";
        if (!verdict.reason.empty() || !reply.path.empty())
            continue;
        reply.path = verdict.path;
        reply.step = verdict.step;
        if (const std::optional<std::string> note = noteOnLatestFile(reply.path))
            reply.notes.push_back(*note);
        if (!request.all)
            break;
    }
    return reply;
}

} // namespace shardscope
