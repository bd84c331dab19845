#include "engine/runs/launchers/slurm.h"

#include "engine/support/text.h"

#include <re2/re2.h>

#include <algorithm>
#include <map>
#include <mutex>

namespace shardscope {
namespace {

using namespace std::chrono_literals;

/// Parses M, M:S, H:M:S, D-H, D-H:M or D-H:M:S.
Index secondsOf(const std::string& time) {
    static const RE2 pattern(R"((?:(\d{1,4})-)?(\d{1,7})(?::(\d\d?))?(?::(\d\d?))?)");
    std::string days;
    std::string first;
    std::string second;
    std::string third;
    if (!RE2::FullMatch(time, pattern, &days, &first, &second, &third))
        refuse("the time limit '{}' is not like 90, 4:00:00 or 2-12", time);
    const auto number = [](const std::string& digits) { return parseIndex(digits).value_or(0); };
    if (days.empty() && third.empty())
        return number(first) * 60 + number(second);
    return ((number(days) * 24 + number(first)) * 60 + number(second)) * 60 + number(third);
}

/// Returns the flags that sbatch and srun share.
std::vector<std::string> allocationFlags(const SlurmOptions& options, int ranks) {
    if (options.nodes < 1 || options.gpus < 0 || ranks % options.nodes != 0)
        refuse("{} cannot be spread evenly over {}{}", counted(ranks, "rank"), counted(options.nodes, "node"),
               options.gpus == 0 ? "" : fmt::format(" with {} each", counted(options.gpus, "GPU")));
    std::vector<std::string> flags{fmt::format("--nodes={}", options.nodes),
                                   fmt::format("--ntasks-per-node={}", ranks / options.nodes)};
    if (options.gpus > 0)
        flags.push_back(fmt::format("--gres=gpu:{}", options.gpus));
    // Slurm gives a task one core, which cannot feed a GPU while it also saves and communicates.
    constexpr int coresPerGpu = 4;
    const int usual = std::max(1, coresPerGpu * options.gpus / std::max(1, ranks / options.nodes));
    flags.push_back(fmt::format("--cpus-per-task={}", options.cpus > 0 ? options.cpus : usual));
    for (const auto& [flag, value] : {std::pair{"partition", options.partition}, {"account", options.account}}) {
        if (!RE2::FullMatch(value, R"([\w.,@:+-]*)"))
            refuse("'{}' is no name of a Slurm {}", value, flag);
        if (!value.empty())
            flags.push_back(fmt::format("--{}={}", flag, value));
    }
    if (!options.time.empty()) {
        secondsOf(options.time); // Refuses what Slurm would misread.
        flags.push_back("--time=" + options.time);
    }
    return flags;
}

std::string runSlurmCommand(const std::vector<std::string>& words) {
    const CapturedOutput output = runAndCapture({.arguments = words}, 120s);
    if (!output.succeeded())
        fail("{} {}: {}", words[0], output.status ? output.status->description() : "did not answer",
             trimmed(output.text));
    return output.text;
}

/// Without this flag, a command would act on the job of that number on the cluster that it runs on.
std::vector<std::string> onClusterOf(const SlurmJob& job, std::vector<std::string> words) {
    if (!job.cluster.empty())
        words.insert(words.begin() + 1, "--clusters=" + job.cluster);
    return words;
}

SlurmJob jobIn(const std::string& answer) {
    SlurmJob job;
    RE2::PartialMatch(answer, R"((?m)^(\d+)(?:;([\w.-]+))?\s*$)", &job.id, &job.cluster);
    return job;
}

std::optional<QueueEntry> runSqueue(const SlurmJob& job) {
    static const RE2 pattern(R"((?m)^([A-Z_]+)\|(.*)$)");
    if (!findProgram("squeue"))
        return std::nullopt;
    const CapturedOutput output = runAndCapture(
        {.arguments = onClusterOf(job, {"squeue", "--noheader", "--format=%T|%r", "--jobs=" + job.id})}, 30s);
    QueueEntry entry;
    if (output.succeeded())
        RE2::PartialMatch(output.text, pattern, &entry.state, &entry.reason);
    else if (output.text.find("Invalid job id") == std::string::npos)
        return std::nullopt;
    return entry;
}

std::string batchScript(const SlurmOptions& options, int tasks, bool requeues, const RunFolder& run) {
    const std::vector<std::string> flags = allocationFlags(options, tasks);
    std::string name = run.path().filename().string();
    RE2::GlobalReplace(&(name = validUtf8(name)), R"([^\w.-])", "_");
    const std::string script =
        fmt::format("#!/bin/sh\n#SBATCH --job-name={}\n#SBATCH {}\n", name, join(flags, "\n#SBATCH "));
    Index warning = 300;
    if (!options.time.empty()) {
        const Index limit = secondsOf(options.time);
        // Slurm may signal a minute early, and a Slurm job that is signalled as it starts would be requeued for ever.
        if (limit < 180)
            refuse("a time limit of {} seconds leaves no time to train and save; give at least 3 minutes", limit);
        warning = std::clamp<Index>(limit / 10, 30, 600);
    }
    return script +
           fmt::format("#SBATCH --output=/dev/null\n#SBATCH --{}requeue\n#SBATCH --signal=B:USR1@{}\n\n"
                       "# On USR1 the run saves and {}.\nexec {} supervise {} >>{} 2>&1\n",
                       requeues ? "" : "no-", warning,
                       requeues ? "requeues itself. It then resumes from its newest whole checkpoint" : "stops",
                       shellQuoted(executablePath().string()), shellQuoted(run.path().string()),
                       shellQuoted((run.path() / "slurm.log").string()));
}

} // namespace

std::string slurmScript(const SlurmOptions& options, int ranks, const RunFolder& run) {
    std::string script = batchScript(options, ranks, true, run);
    if (options.gpus > 0 && ranks / options.nodes > options.gpus)
        refuse("{} ranks on a node need a GPU each, and the Slurm job asks for {}", ranks / options.nodes,
               options.gpus);
    return script;
}

std::string slurmScriptForCommand(const SlurmOptions& options, bool mayRestart, const RunFolder& run) {
    return batchScript(options, options.nodes, mayRestart, run);
}

int nodesOfSlurmJob() {
    return static_cast<int>(parseIndex(environmentValue("SLURM_JOB_NUM_NODES")).value_or(1));
}

std::vector<std::string> srunFor(const SlurmOptions& options, int ranks) {
    std::vector<std::string> words = allocationFlags(options, ranks);
    // Inside a Slurm job, srun would take the number of tasks and the MPI plugin from the environment.
    words.insert(words.begin(), {"srun", "--job-name=shardscope", fmt::format("--ntasks={}", ranks), "--mpi=none",
                                 "--kill-on-bad-exit"});
    return words;
}

void submitToSlurm(const RunFolder& run, const Attempt& attempt) {
    const fs::path script = run.attemptFolder(attempt.number) / "job.sh";
    const std::string text = attempt.script ? slurmScriptForCommand(*attempt.slurm, attempt.script->restarts > 0, run)
                                            : slurmScript(*attempt.slurm, attempt.ranks, run);
    replaceFile(script, text);
    // SBATCH_* variables override a script's flags, and only the command line overrides them.
    constexpr std::string_view directive = "#SBATCH ";
    std::vector<std::string> words{"sbatch", "--parsable"};
    for (const std::string& line : split(text.substr(0, text.find("\n\n")), '\n'))
        if (line.starts_with(directive))
            words.push_back(line.substr(directive.size()));
    words.push_back(script);
    const std::string answer = runSlurmCommand(words);
    const SlurmJob job = jobIn(answer);
    if (job.id.empty())
        fail("sbatch named no Slurm job: {}", trimmed(answer));
    recordSlurmJob(run, attempt.number, job);
}

void recordSlurmJob(const RunFolder& run, int attempt, const SlurmJob& job) {
    replaceFile(run.attemptFolder(attempt) / "slurm-job",
                job.id + (job.cluster.empty() ? "" : ";") + job.cluster + '\n');
}

SlurmJob slurmJobOf(const RunFolder& run, int attempt) {
    const fs::path file = run.attemptFolder(attempt) / "slurm-job";
    return fs::exists(file) ? jobIn(readFile(file, 1024)) : SlurmJob();
}

std::optional<QueueEntry> askQueue(const SlurmJob& job) {
    using Clock = std::chrono::steady_clock;
    static std::mutex mutex;
    static std::map<std::string, std::pair<Clock::time_point, std::optional<QueueEntry>>> answers;
    const std::scoped_lock lock(mutex);
    auto& [expiry, answer] = answers[job.id + ';' + job.cluster];
    if (Clock::now() >= expiry) {
        answer = runSqueue(job);
        expiry = Clock::now() + (answer && answer->state.empty() ? 300s : 5s);
    }
    return answer;
}

void cancelSlurmJob(const SlurmJob& job) {
    runSlurmCommand(onClusterOf(job, {"scancel", job.id}));
}

void requeueSlurmJob(const SlurmJob& job) {
    // The job itself does this, on its own cluster.
    runSlurmCommand({"scontrol", "requeue", job.id});
}

} // namespace shardscope
