#include "app/cli/commands.h"
#include "app/cli/launch_arguments.h"
#include "app/cli/request.h"
#include "engine/runs/config/config_reader.h"
#include "engine/runs/launch/run_plan.h"
#include "engine/support/text.h"

#include <csignal>

namespace shardscope::cli {
namespace {

using namespace std::chrono_literals;

/// Passes on what the command prints, through all its restarts. A thread does that, so that a terminal which takes no
/// more never holds up the supervisor.
class OutputEcho {
public:
    OutputEcho(const RunFolder& run, int attempt, std::FILE* stream)
        : m_run(run), m_attempt(attempt), m_stream(stream), m_thread(repeatEvery(50ms, [this] { catchUp(); })) {}
    OutputEcho(const OutputEcho&) = delete;
    OutputEcho& operator=(const OutputEcho&) = delete;

    ~OutputEcho() {
        m_thread = {};
        // The last lines may still be on their way into the file.
        std::this_thread::sleep_for(50ms);
        catchUp();
    }

private:
    void catchUp() try {
        for (copyNewBytes(); fs::exists(m_run.attemptFolder(m_attempt + 1)); copyNewBytes()) {
            m_offset = 0;
            printNotices(m_run.attempt(++m_attempt).findings);
        }
    } catch (const std::runtime_error&) {
        return; // The terminal or the disk has gone, and the run goes on without.
    }

    void copyNewBytes() {
        const fs::path path = m_run.outputFile(m_attempt);
        if (!fs::exists(path))
            return;
        const FileHandle file = FileHandle::openToRead(path);
        for (const Index size = file.stamp().size; m_offset < size;) {
            const std::string bytes = file.readAt(m_offset, std::min<Index>(size - m_offset, 1 << 20));
            std::fwrite(bytes.data(), 1, bytes.size(), m_stream);
            m_offset += std::ssize(bytes);
        }
        std::fflush(m_stream);
    }

    const RunFolder& m_run;
    int m_attempt;
    std::FILE* m_stream;
    Index m_offset = 0;
    std::jthread m_thread;
};

int showPlan(const RunPlan& plan, bool json) {
    if (json) {
        printJson(toJson(plan));
    } else if (!plan.description.empty()) {
        printTable({{"Command", plan.description},
                    {"Ranks", plan.ranks > 0 ? std::to_string(plan.ranks) : "not known"},
                    {"Resumes", plan.resume.empty() ? "nothing" : plan.resume}},
                   "ll");
        printScriptAndFindings(plan, true);
    }
    refuseErrors(plan.findings);
    return 0;
}

int runScript(const LaunchArguments& arguments) {
    const RunSpec spec = arguments.specWithSlurm();
    const RunPlan plan = planRun(spec);
    if (arguments.dryRun)
        return showPlan(plan, arguments.json);
    printNotices(plan.findings);
    const RunFolder run(spec.out);
    const Attempt attempt = addAttempt(spec, plan);
    if (!plan.resume.empty())
        printNotice("resuming from " + plan.resume);
    if (arguments.detach || attempt.slurm)
        launchDetached(run, attempt);
    if (!arguments.detach) {
        // A dropped ssh link or a closed pipe must not end the run.
        if (!attempt.slurm)
            std::signal(SIGPIPE, SIG_IGN);
        const OutputEcho echo(run, attempt.number, arguments.json ? stderr : stdout);
        attempt.slurm ? followSlurmJob(run, true) : void(supervise(run, attempt));
    }
    return reportEnd(run, arguments.json);
}

} // namespace

Command runCommand() {
    const auto arguments = std::make_shared<LaunchArguments>();
    RunSpec& spec = arguments->spec;
    ScriptSpec& script = spec.script.emplace();
    return {
        "run", "Start your own command as a run",
        arguments->withSharedOptions(
            {{"[COMMAND]", Rest{&script.command}, "The command, after --; without one, the run's last"},
             {"--out", &spec.out, "The run's folder", "RUN"},
             {"--checkpoints", &script.checkpoints, "Where the script saves (default RUN/checkpoints)", "DIR"},
             {"--resume", &spec.resume, "Go back to this checkpoint, in place of the newest good one", "CHECKPOINT"},
             {"--restarts", &script.restarts, "Start a failed or preempted command again, at most this often"},
             {"--ranks", &spec.ranks, "How many ranks the command starts, if its words do not show that"},
             {"--chdir", &script.folder, "The folder to start the command in", "DIR"},
             {"--detach", &arguments->detach, "Return at once, and leave the run going"},
             {"--dry-run", &arguments->dryRun, "Say what would be started and resumed; write nothing"},
             jsonOption(arguments->json),
             hostOption()}),
        [arguments] { return runScript(*arguments); }};
}

} // namespace shardscope::cli
