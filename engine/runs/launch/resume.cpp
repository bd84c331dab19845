#include "engine/analysis/verify/non_finite.h"
#include "engine/analysis/verify/verify.h"
#include "engine/formats/deepspeed/foreign_files.h"
#include "engine/formats/open.h"
#include "engine/formats/series.h"
#include "engine/runs/config/config_document.h"
#include "engine/runs/launch/preflight.h"
#include "engine/support/text.h"

#include <map>

namespace shardscope {
namespace {

std::vector<fs::path> laterCheckpoints(const RunFolder& run, const fs::path& resumed, Index step) {
    std::vector<fs::path> later;
    std::error_code ignored;
    for (const auto& [saved, tag] : tagsByStep(run.checkpoints()))
        if (saved >= step && !fs::equivalent(run.checkpoints() / tag, resumed, ignored))
            later.push_back(run.checkpoints() / tag);
    return later;
}

/// A checkpoint to try, after its step as far as that is known before it is opened.
using Candidate = std::pair<Index, fs::path>;

/// Lists the newest first. Until a run has saved beyond the checkpoint that it last started from, that is its newest.
std::vector<Candidate> candidatesOf(const RunFolder& run) {
    std::map<Index, fs::path> saved;
    for (const auto& [step, tag] : tagsByStep(run.checkpoints()))
        saved.emplace(step, run.checkpoints() / tag);
    if (run.attemptCount() > 0)
        if (const Attempt last = run.lastAttempt();
            !last.resume.empty() && (saved.empty() || saved.rbegin()->first < last.resumeStep))
            saved.emplace(last.resumeStep, last.resume);
    return {saved.rbegin(), saved.rend()};
}

/// Lists the newest first, whatever the folder's `latest` file says.
std::vector<Candidate> candidatesIn(const fs::path& folder) {
    Task task;
    std::vector<Candidate> candidates;
    for (const CheckpointVerdict& verdict : findLatest({.folder = folder.string(), .all = true}, task).checkpoints)
        if (verdict.hasOptimizer || !verdict.whole)
            candidates.emplace_back(verdict.step.value_or(numberInName(Location(verdict.path).name()).value_or(0)),
                                    verdict.path);
    return candidates;
}

Layout newestSound(const std::vector<Candidate>& candidates, const fs::path& folder, std::vector<Finding>& findings) {
    for (const auto& [step, path] : candidates) {
        try {
            return openSound(path);
        } catch (const Error& error) {
            findings.push_back({Severity::Warning, "damaged_checkpoint",
                                fmt::format("resume: passing over step {}: {}", step, error.what())});
        }
    }
    refuse("resume: no checkpoint in {} is whole and finite, with optimizer state", folder.string());
}

/// Returns nothing if the run has no checkpoint at all.
std::optional<Layout> chooseCheckpoint(const RunFolder& run, const fs::path& asked, std::vector<Finding>& findings) {
    if (asked.empty()) {
        const std::vector<Candidate> own = candidatesOf(run);
        return own.empty() ? std::nullopt : std::optional(newestSound(own, run.checkpoints(), findings));
    }
    if (const RunFolder other(asked); other.attemptCount() > 0)
        return newestSound(candidatesOf(other), other.checkpoints(), findings);
    const std::vector<fs::path> listed = listCheckpoints(asked);
    if (listed.size() > 1)
        return newestSoundIn(asked, findings);
    return openSound(listed.empty() ? asked : listed.front());
}

} // namespace

Layout openSound(const fs::path& path) {
    Layout layout = openCheckpoint(path);
    requireWhole(layout);
    deepspeed::requireOneSave(layout);
    if (const std::optional<Finding> diverged = sampleForNonFinite(layout, SampleSize::Large))
        fail("{} has diverged: {}. {}", path.string(), diverged->message, diverged->advice);
    return layout;
}

Layout newestSoundIn(const fs::path& folder, std::vector<Finding>& findings) {
    return newestSound(candidatesIn(folder), folder, findings);
}

std::string canonicalOf(const Location& checkpoint) {
    return checkpoint.isDistant() ? checkpoint.string() : fs::weakly_canonical(fs::absolute(checkpoint.key())).string();
}

ResumePoint findResumePoint(const RunFolder& run, const fs::path& asked, const RunConfig& config,
                            std::vector<Finding>& findings) {
    const std::optional<Layout> layout = chooseCheckpoint(run, asked, findings);
    if (!layout) {
        findings.push_back(
            {Severity::Warning, "nothing_saved", "resume: the run has saved no checkpoint, so it starts from step 0"});
        return {};
    }
    if (!layout->state.step)
        refuse("resume: {} records no step; to start from its weights, merge it into a folder and give that as the "
               "config's model",
               layout->folder.string());
    requireSameModel(*layout, config, findings);
    const bool isFile = Location(asked).isFile() && layout->tag.empty();
    ResumePoint point{canonicalOf(isFile ? Location(asked) : layout->folder), *layout->state.step};
    if (const int saved = layout->topology.dp; saved != config.ranks && layout->topology.zeroStage)
        findings.push_back({Severity::Note, "resharding",
                            fmt::format("resume: saved by {}, and resharded for {} as it loads", counted(saved, "rank"),
                                        config.ranks)});
    if (const Index later = std::ssize(laterCheckpoints(run, point.path, point.step)); later > 0)
        findings.push_back(
            {Severity::Warning, "superseded",
             fmt::format("resume: {} from step {} on will move to {}", counted(later, "other checkpoint"), point.step,
                         (run.attemptFolder(run.attemptCount() + 1) / "superseded").string())});
    return point;
}

void noteConfigChanges(const Json& before, const Json& after, std::vector<Finding>& findings) {
    std::map<std::string, std::pair<Json, Json>> values;
    for (auto& [key, value] : flattenConfig(before))
        values[key].first = std::move(value);
    for (auto& [key, value] : flattenConfig(after))
        values[key].second = std::move(value);
    const auto text = [](const Json& value) { return value.isNull() ? "not set" : toText(value); };
    for (const auto& [key, both] : values)
        if (!(both.first == both.second))
            findings.push_back({Severity::Note, "changed_key",
                                fmt::format("{}: was {}, and is now {}", key, text(both.first), text(both.second))});
}

void setAsideLaterCheckpoints(const RunFolder& run, const Attempt& attempt) {
    const fs::path folder = run.attemptFolder(attempt.number) / "superseded";
    for (const fs::path& checkpoint : laterCheckpoints(run, attempt.resume, attempt.resumeStep)) {
        fs::create_directories(folder);
        fs::rename(checkpoint, folder / checkpoint.filename());
    }
    if (const std::map<Index, std::string> left = tagsByStep(run.checkpoints()); left.empty())
        fs::remove(run.checkpoints() / "latest");
    else
        replaceFile(run.checkpoints() / "latest", left.rbegin()->second);
}

std::vector<Attempt> rollbacksOf(const RunFolder& run) {
    std::vector<Attempt> rollbacks;
    for (int number = 1, count = run.attemptCount(); number <= count; ++number)
        if (Attempt attempt = run.attempt(number); attempt.script && attempt.script->wentBack)
            rollbacks.push_back(std::move(attempt));
    return rollbacks;
}

bool abandons(const Attempt& rollback, const std::string& checkpoint, Index step,
              const std::function<double()>& written) {
    return checkpoint != rollback.resume && step >= rollback.resumeStep && written() < rollback.started;
}

} // namespace shardscope
