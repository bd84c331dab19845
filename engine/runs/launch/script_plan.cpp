#include "engine/analysis/values/damage.h"
#include "engine/analysis/verify/verify.h"
#include "engine/formats/open.h"
#include "engine/runs/launch/checkpoint_copies.h"
#include "engine/runs/launch/preflight.h"
#include "engine/runs/launch/script_run.h"
#include "engine/runs/launchers/command.h"
#include "engine/runs/launchers/slurm.h"
#include "engine/runs/watch/checkpoint_watch.h"
#include "engine/support/text.h"

#include <unistd.h>

namespace shardscope {
namespace {

/// All that an attempt starts from, with what the spec leaves open taken from the attempt before.
struct ScriptLaunch {
    Attempt attempt;
    AttemptCommands commands;
    std::optional<Attempt> last;
};

std::string absoluteOrEmpty(const fs::path& path, const fs::path& folder) {
    return path.empty() ? "" : fs::weakly_canonical(folder / path).string();
}

void countRanks(ScriptLaunch& launch) {
    Attempt& attempt = launch.attempt;
    std::optional<int> ranks = attempt.script->givenRanks;
    if (ranks && (*ranks < 1 || *ranks > maxRanks))
        refuse("ranks: the number must be from 1 to {}, not {}", maxRanks, *ranks);
    if (!ranks)
        ranks = ranksOfCommand(launch.commands.words, attempt.slurm ? attempt.slurm->gpus : visibleGpuCount());
    attempt.ranks = ranks.value_or(1);
    attempt.script->knowsRanks = ranks.has_value();
}

ScriptLaunch launchOf(const RunSpec& spec) {
    const RunFolder run(spec.out);
    const ScriptSpec& script = *spec.script;
    const int count = spec.out.empty() ? 0 : run.attemptCount();
    ScriptLaunch launch{.attempt = {.number = count + 1, .slurm = spec.slurm, .script = ScriptAttempt()}};
    if (count > 0 && !launch.last.emplace(run.attempt(count)).script)
        refuse("out: {} holds a run of `shardscope train`; choose another folder", run.path().string());
    ScriptAttempt& own = *launch.attempt.script;
    AttemptCommands& commands = launch.commands;
    if (script.command.empty()) {
        if (commands = run.commandsOf(count); commands.words.empty())
            refuse("command: missing{}",
                   !launch.last ? "" : "; it is kept only for a run that you started, in this very folder");
        own = *launch.last->script;
        own.restartsUsed = 0;
        launch.attempt.slurm = spec.slurm ? spec.slurm : launch.last->slurm;
    } else {
        commands = {.folder = fs::current_path(), .words = script.command};
        own.command = shownCommand(script.command);
        own.checkpoints = launch.last ? launch.last->script->checkpoints : "";
    }
    if (!script.folder.empty())
        commands.folder = absoluteOrEmpty(script.folder, fs::current_path());
    // The script's own arguments name its checkpoints from where it starts.
    if (!script.checkpoints.empty())
        own.checkpoints = absoluteOrEmpty(script.checkpoints, commands.folder);
    if (!spec.onAlert.empty())
        commands.onAlert = spec.onAlert;
    if (own.restarts = script.restarts.value_or(own.restarts); own.restarts < 0)
        refuse("restarts: the number cannot be negative");
    launch.attempt.copyTo = placeForCopies(spec);
    own.wentBack = !spec.resume.value_or("").empty();
    if (spec.ranks)
        own.givenRanks = spec.ranks;
    countRanks(launch);
    return launch;
}

void dropAbandoned(const RunFolder& run, Attempt& attempt, std::vector<CheckpointVerdict>& verdicts) {
    for (const Attempt& rollback : rollbacksOf(run))
        std::erase_if(verdicts, [&](const CheckpointVerdict& verdict) {
            const bool abandoned =
                abandons(rollback, verdict.path, verdict.step.value_or(0), [&] { return savedAt(verdict.path); });
            if (abandoned)
                attempt.findings.push_back({Severity::Note, "superseded",
                                            fmt::format("resume: passing over {}, as attempt {} went back to step {}",
                                                        verdict.path, rollback.number, rollback.resumeStep)});
            return abandoned;
        });
}

void resumeChosen(const fs::path& chosen, Attempt& attempt) {
    const std::vector<fs::path> listed = listCheckpoints(chosen);
    // A run's copies are resumed as its own checkpoints would be.
    if (listed.size() > 1 && isObjectUrl(chosen.native()))
        attempt.resume = newestSoundIn(chosen, attempt.findings).location().string();
    else if (listed.size() != 1)
        refuse("resume: {} holds {}; name one", chosen.string(), counted(std::ssize(listed), "checkpoint"));
    else
        attempt.resume = canonicalOf(listed.front());
    attempt.resumeStep = openSound(attempt.resume).state.step.value_or(0);
}

/// Sets the attempt to resume the newest checkpoint that is whole and finite.
void chooseResume(const RunFolder& run, ScriptLaunch& launch) {
    Attempt& attempt = launch.attempt;
    const fs::path folder = run.checkpointsOf(attempt);
    Task task;
    std::vector<CheckpointVerdict> verdicts;
    if (fs::exists(folder))
        verdicts = findLatest({.folder = folder.string(), .all = true}, task).checkpoints;
    dropAbandoned(run, attempt, verdicts);
    // The last attempt may have resumed from elsewhere, such as a repaired copy, and failed before it saved anything.
    if (const std::optional<Attempt>& last = launch.last;
        last && last->script->checkpoints == attempt.script->checkpoints && !last->resume.empty() &&
        Location(last->resume).exists() && std::ranges::count(verdicts, last->resume, &CheckpointVerdict::path) == 0)
        verdicts.insert(
            std::ranges::find_if(
                verdicts, [&](const CheckpointVerdict& each) { return each.step && each.step < last->resumeStep; }),
            {.path = last->resume, .step = last->resumeStep});
    for (const CheckpointVerdict& verdict : verdicts) {
        try {
            if (!verdict.reason.empty())
                fail("{}", verdict.reason);
            openSound(verdict.path);
            attempt.resume = verdict.path;
            attempt.resumeStep = verdict.step.value_or(0);
            return;
        } catch (const Error& error) {
            attempt.findings.push_back({Severity::Warning, "damaged_checkpoint",
                                        fmt::format("resume: passing over {}: {}", verdict.path, error.what())});
        }
    }
    // One bad checkpoint is a first save that died. With more, a script that starts anew would save over real work.
    if (verdicts.size() > 1)
        refuse("resume: none of the {} in {} is whole and finite; repair one, or move them away to start anew",
               counted(std::ssize(verdicts), "checkpoint"), folder.string());
}

void checkCommand(const ScriptLaunch& launch, std::vector<Finding>& findings) {
    const AttemptCommands& commands = launch.commands;
    const std::optional<SlurmOptions>& slurm = launch.attempt.slurm;
    if (!fs::is_directory(commands.folder))
        refuse("folder: {} is no folder", commands.folder);
    const std::string& program = commands.words.front();
    const bool isPath = program.find('/') != std::string::npos;
    if (isPath ? ::access((fs::path(commands.folder) / program).c_str(), X_OK) != 0 : !findProgram(program))
        findings.push_back({slurm ? Severity::Warning : Severity::Error, "no_program",
                            fmt::format("command: {} is {}", program, isPath ? "no executable file" : "not on PATH")});
    if (slurm && !findProgram("sbatch"))
        refuse("slurm: sbatch is not on PATH");
    if (slurm && slurm->nodes > 1 && staysOnItsNode(commands.words))
        findings.push_back({Severity::Warning, "one_node", "command: it starts on the Slurm job's first node only",
                            "Put srun in front of it, to start it on each."});
}

void noteReshaping(ScriptLaunch& launch) {
    Attempt& attempt = launch.attempt;
    if (const std::optional<int> dp = degreeToReshapeTo(attempt, launch.last))
        attempt.findings.push_back({Severity::Note, "resharding",
                                    fmt::format("resume: the script gets a copy that is reshaped to dp {}", *dp)});
    else if (!attempt.resume.empty() && !attempt.script->knowsRanks && launch.last &&
             launch.last->script->command != attempt.script->command)
        attempt.findings.push_back({Severity::Note, "ranks_unknown",
                                    "resume: the command does not show its number of ranks, so nothing is reshaped",
                                    "If that number has changed, give --ranks."});
}

} // namespace

std::optional<int> degreeToReshapeTo(const Attempt& attempt, const std::optional<Attempt>& before) {
    if (attempt.resume.empty() || !attempt.script->knowsRanks)
        return std::nullopt;
    // What as many ranks have saved fits them, even if they divide themselves in a way that the files do not show.
    if (before && before->script->knowsRanks && before->ranks == attempt.ranks && before->resume != attempt.resume &&
        !attempt.script->wentBack && savedAt(attempt.resume) > before->started)
        return std::nullopt;
    const auto layout = std::make_shared<const Layout>(openCheckpoint(fs::path(attempt.resume)));
    const Topology& saved = layout->topology;
    if (saved.ranks() == attempt.ranks || !holdsOptimizer(*layout))
        return std::nullopt;
    const int modelRanks = saved.tp * saved.pp;
    if (attempt.ranks % modelRanks != 0)
        refuse("resume: {} has {} model-parallel ranks, which do not divide {}", attempt.resume, modelRanks,
               attempt.ranks);
    const int dp = attempt.ranks / modelRanks;
    const ResumeVerdict verdict = judgeResumption(layout, true, {.checkpoint = {attempt.resume}, .dp = dp}).value();
    if (verdict.verdict == Resumption::Impossible)
        refuse("resume: {} cannot be fitted to {}: {}", attempt.resume, counted(attempt.ranks, "rank"), verdict.reason);
    return verdict.verdict == Resumption::AfterReshape ? std::optional(dp) : std::nullopt;
}

RunPlan planScript(const RunSpec& spec) {
    const RunFolder run(spec.out);
    RunPlan plan{.out = spec.out.empty() ? "" : run.path().string(), .ranks = 0};
    ScriptLaunch launch;
    try {
        launch = launchOf(spec);
        const Attempt& attempt = launch.attempt;
        plan.description = attempt.script->command;
        plan.ranks = attempt.script->knowsRanks ? attempt.ranks : 0;
        if (attempt.slurm)
            plan.script = slurmScriptForCommand(*attempt.slurm, attempt.script->restarts > 0, run);
        checkCommand(launch, plan.findings);
        if (launch.last && briefStatusOf(run).state == RunState::Running)
            refuse("out: the run in {} is still running; stop it first", plan.out);
        if (!spec.out.empty()) {
            attempt.script->wentBack ? resumeChosen(*spec.resume, launch.attempt) : chooseResume(run, launch);
            noteReshaping(launch);
        }
        if (const fs::path snapshots = run.path() / "snapshots"; launch.last && fs::exists(snapshots))
            plan.findings.push_back(
                {Severity::Note, "snapshots",
                 fmt::format("resume: what is in {} is not handed to the script", snapshots.string()),
                 "Load it yourself, and give `watch` a function that saves all your state."});
        checkPlaceForCopies(spec, attempt.resumeStep);
        plan.resume = attempt.resume;
        plan.firstStep = attempt.resumeStep;
    } catch (const std::runtime_error& error) {
        plan.findings.push_back({Severity::Error, "bad_script", error.what()});
    }
    std::ranges::move(launch.attempt.findings, std::back_inserter(plan.findings));
    rankFindings(plan.findings);
    plan.ready = !hasError(plan.findings);
    return plan;
}

Attempt addScriptAttempt(const RunSpec& spec, const RunPlan& plan) {
    ScriptLaunch launch = launchOf(spec);
    Attempt& attempt = launch.attempt;
    attempt.resume = plan.resume;
    attempt.resumeStep = plan.firstStep;
    attempt.findings = plan.findings;
    attempt.started = secondsSinceEpoch();
    RunFolder(spec.out).addAttempt(attempt, launch.commands);
    return attempt;
}

Attempt addRestart(const RunFolder& run, const Attempt& last) {
    ScriptLaunch launch = launchOf(specToResume(run.path(), last));
    Attempt& attempt = launch.attempt;
    attempt.script->restartsUsed = last.script->restartsUsed + 1;
    const std::string reason = readOutcome(run, last.number).value_or(RunOutcome()).message;
    attempt.findings.push_back({Severity::Warning, "restart",
                                fmt::format("Restart {} of {}, because {}", attempt.script->restartsUsed,
                                            attempt.script->restarts, reason.substr(0, reason.find("; the output")))});
    chooseResume(run, launch);
    noteReshaping(launch);
    attempt.started = secondsSinceEpoch();
    run.addAttempt(attempt, launch.commands);
    if (const SlurmJob job = slurmJobOf(run, last.number); !job.id.empty())
        recordSlurmJob(run, attempt.number, job);
    return attempt;
}

} // namespace shardscope
