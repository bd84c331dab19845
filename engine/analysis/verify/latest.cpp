#include "engine/analysis/verify/latest.h"

#include "engine/analysis/values/damage.h"
#include "engine/analysis/verify/verify.h"
#include "engine/formats/open.h"
#include "engine/support/byte_order_mark.h"
#include "engine/support/text.h"

#include <map>

namespace shardscope {
namespace {

constexpr std::string_view digits = "0123456789";

struct Candidate {
    /// From the save folder.
    std::string name;
    /// On each disk that has it.
    std::vector<fs::path> places;
    std::optional<CheckpointVerdict> verdict;

    Index step() const { return (verdict && verdict->step ? verdict->step : numberInName(name)).value_or(-1); }
};

std::vector<Candidate> listCandidates(const LatestRequest& request) {
    std::vector<std::string> folders{request.folder};
    folders.insert(folders.end(), request.otherFolders.begin(), request.otherFolders.end());
    std::map<std::string, std::vector<fs::path>> places;
    for (const fs::path folder : folders) {
        if (!fs::exists(folder))
            refuse("{} does not exist", folder.string());
        for (const fs::path& path : listCheckpoints(folder))
            places[fs::absolute(path)
                       .lexically_normal()
                       .lexically_relative(fs::absolute(folder).lexically_normal())
                       .string()]
                .push_back(path);
    }
    std::vector<Candidate> candidates;
    for (auto& [name, paths] : places)
        candidates.push_back({name, std::move(paths)});
    return candidates;
}

CheckpointVerdict judge(const Candidate& candidate, bool deep, Task& task) {
    CheckpointVerdict verdict{.path = candidate.places.front().string()};
    try {
        const Layout layout = openCheckpoint(
            candidate.places.front(), {.otherFolders = {candidate.places.begin() + 1, candidate.places.end()}}, task);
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

void sortNewestFirst(std::vector<Candidate>& candidates) {
    std::ranges::sort(candidates, [](const Candidate& a, const Candidate& b) {
        if (a.step() != b.step())
            return a.step() > b.step();
        std::error_code vanished;
        const auto timeOfA = fs::last_write_time(a.places.front(), vanished);
        const auto timeOfB = fs::last_write_time(b.places.front(), vanished);
        return timeOfA != timeOfB ? timeOfA > timeOfB : naturalLess(b.name, a.name);
    });
}

bool differOnlyInNumbers(const std::vector<Candidate>& candidates) {
    const auto letters = [](std::string name) {
        std::erase_if(name, [](char c) { return digits.find(c) != digits.npos; });
        return name;
    };
    return std::ranges::all_of(
        candidates, [&](const Candidate& other) { return letters(other.name) == letters(candidates.front().name); });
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
std::optional<std::string> noteOnLatestFile(const fs::path& chosen) {
    const fs::path folder = chosen.has_filename() ? chosen : chosen.parent_path();
    const fs::path file = folder.parent_path() / "latest";
    std::error_code unreadable;
    if (!fs::is_regular_file(file, unreadable) || fs::file_size(file, unreadable) > 4096)
        return std::nullopt;
    const std::string content = readFile(file);
    const std::string_view tag = trimmed(withoutByteOrderMark(content));
    if (tag == folder.filename().string())
        return std::nullopt;
    return fmt::format("{} names '{}', so give DeepSpeed's load_checkpoint the tag {}", file.string(), tag,
                       folder.filename().string());
}

} // namespace

std::optional<Index> numberInName(std::string_view name) {
    const std::size_t end = name.find_last_of(digits) + 1;
    const std::size_t begin = name.substr(0, end).find_last_not_of(digits) + 1;
    return parseIndex(name.substr(begin, end - begin));
}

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

    // A Trainer writes the weights first, so a save that died can look like a whole model.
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
