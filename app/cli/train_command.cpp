#include "app/cli/commands.h"
#include "app/cli/launch_arguments.h"
#include "app/cli/request.h"
#include "engine/runs/config/config_reader.h"
#include "engine/runs/folder/event_file.h"
#include "engine/runs/launch/run_plan.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

#include <thread>

namespace shardscope::cli {
namespace {

using namespace std::chrono_literals;

struct TrainArguments : LaunchArguments {
    std::string device = "auto";

    RunSpec completeSpec() const {
        RunSpec complete = specWithSlurm();
        try {
            complete.device = enumFromName<DeviceChoice>(device);
        } catch (const Error& error) {
            refuse("--device: {}", error.what());
        }
        return complete;
    }
};

/// Prints rank 0's events, a line at a time.
class ProgressPrinter {
public:
    ProgressPrinter(const RunFolder& run, const Attempt& attempt)
        : m_run(run), m_config(configOf(attempt)), m_events(run.eventFile(attempt.number, 0)) {}

    void operator()() try {
        while (m_events.hasMore())
            for (const Event& event : m_events.read())
                std::visit([this](const auto& body) { this->print(body); }, event.body);
        std::fflush(stdout);
    } catch (const std::system_error&) {
        return; // The terminal has hung up, and the run must still get to save.
    }

private:
    void say(Index step, const std::string& text) const {
        printLine(fmt::format("step {:>{}}/{}  {}", step, std::to_string(m_config.steps).size(), m_config.steps, text));
    }

    void print(const StepEvent& step) {
        m_seconds += step.seconds;
        ++m_steps;
        if (step.step % m_config.stepsPerPrint != 0 && step.step != m_config.steps)
            return;
        say(step.step, fmt::format("loss {:.4f}  lr {:.2e}  {:.0f} ms a step  sent {}{}", step.loss.value_or(NAN),
                                   step.lr, 1000 * m_seconds / m_steps, formatBytes(step.bytesSent),
                                   step.skipped ? "  (overflow: skipped)" : ""));
        m_seconds = m_steps = 0;
    }
    void print(const ValidationEvent& validation) const {
        say(validation.step, fmt::format("validation loss {:.4f}", validation.loss));
    }
    void print(const FreezeEvent& freeze) const { say(freeze.step, "the variance is frozen after this step"); }
    void print(const CheckpointEvent& saved) const {
        say(saved.step, "saved " + (m_run.checkpoints() / saved.tag).string());
    }
    static void print(const LogEvent& line) { printNotice(fmt::format("{}: {}", nameOf(line.severity), line.message)); }
    template <class Other>
    static void print(const Other&) {}

    RunFolder m_run;
    RunConfig m_config;
    EventTail m_events;
    double m_seconds = 0;
    double m_steps = 0;
};

void printPrediction(const RunPlan& plan) {
    const Prediction& chosen = *plan.prediction;
    printTable(
        {{"Run", fmt::format("{}, on {} ({})", plan.description, counted(plan.ranks, "rank"), nameOf(plan.device))},
         {"Parameters", formatCount(chosen.parameters)},
         {"Steps", fmt::format("{} to {}, of {} each", plan.firstStep + 1, plan.lastStep,
                               counted(chosen.tokensPerStep, "token"))},
         {"Checkpoint", formatBytes(chosen.checkpointBytes)}},
        "ll");
    printLine("\nPredicted for each rank (* is this config):");
    Rows rows{{"ZeRO", "weights", "gradients", "optimizer", "buffers", "activations", "peak memory", "sent a step"}};
    if (chosen.compressedBytesPerStep)
        rows[0].emplace_back("compressed");
    for (const Prediction& stage : plan.stages) {
        const MemoryPrediction& memory = stage.memory;
        std::vector<std::string>& row = rows.emplace_back();
        row.push_back(fmt::format("{}{}", stage.zeroStage, stage.zeroStage == chosen.zeroStage ? " *" : ""));
        for (const Index bytes : {memory.weights, memory.gradients, memory.optimizer, memory.buffers,
                                  memory.activations, memory.peak, stage.bytesPerStep})
            row.push_back(formatBytes(bytes));
        if (stage.compressedBytesPerStep)
            row.push_back(formatBytes(*stage.compressedBytesPerStep));
    }
    printTable(rows, "lrrrrrrrr");
}

int dryRun(const RunPlan& plan, bool json) {
    if (json) {
        printJson(toJson(plan));
    } else {
        if (plan.prediction)
            printPrediction(plan);
        else if (!plan.description.empty())
            printLine(fmt::format("{}, on {} ({}), for steps {} to {}", plan.description, counted(plan.ranks, "rank"),
                                  nameOf(plan.device), plan.firstStep + 1, plan.lastStep));
        printScriptAndFindings(plan, !plan.description.empty());
    }
    refuseErrors(plan.findings);
    return 0;
}

int train(const TrainArguments& arguments) {
    const RunSpec spec = arguments.completeSpec();
    const RunPlan plan = planRun(spec);
    if (arguments.dryRun)
        return dryRun(plan, arguments.json);
    printNotices(plan.findings);
    const RunFolder run(spec.out);
    if (arguments.detach)
        launchDetached(run, addAttempt(spec, plan));
    else
        trainInForeground(spec, plan, arguments.json);
    return reportEnd(run, arguments.json);
}

} // namespace

void followSlurmJob(const RunFolder& run, bool quiet) {
    std::optional<ProgressPrinter> printer;
    RunStatus last;
    for (;; std::this_thread::sleep_for(500ms)) {
        const RunStatus status = briefStatusOf(run);
        if (!quiet && status.attempt != last.attempt)
            printer.emplace(run, run.attempt(status.attempt));
        if (printer)
            (*printer)();
        if (status.state != RunState::Running)
            return;
        if (status.activity != last.activity)
            printNotice(fmt::format("Slurm job {} is {}", status.slurmJob, status.activity));
        last = status;
    }
}

RunStatus trainInForeground(const RunSpec& spec, const RunPlan& plan, bool quiet) {
    const Attempt attempt = addAttempt(spec, plan);
    const RunFolder run(spec.out);
    if (!quiet)
        printLine(fmt::format("Training {} on {} ({}){}", plan.description, counted(plan.ranks, "rank"),
                              nameOf(plan.device), plan.resume.empty() ? "" : ", from " + plan.resume));
    if (attempt.slurm) {
        launchDetached(run, attempt);
        followSlurmJob(run, quiet);
    } else {
        supervise(run, attempt, quiet ? std::function<void()>() : ProgressPrinter(run, attempt));
    }
    return statusOf(run);
}

Command trainCommand() {
    const auto arguments = std::make_shared<TrainArguments>();
    RunSpec& spec = arguments->spec;
    return {"train", "Train a model on one or more ranks",
            arguments->withSharedOptions(
                {{"[CONFIG]", &spec.configs, "DeepSpeed configs; later ones override earlier ones"},
                 {"--out", &spec.out, "The run's folder", "RUN"},
                 {"--ranks", &spec.ranks, "Number of ranks; by default one, one for each GPU, or as before"},
                 {"--device", &arguments->device, "Where the ranks compute (default auto)", "auto|cpu|cuda"},
                 {"--set", &spec.set, "Override a key; may be repeated", "KEY.PATH=VALUE"},
                 {"--until", &spec.until, "Save at this step and stop; the schedule is unchanged", "STEP"},
                 {"--resume", &spec.resume, "Go on from the run's newest whole checkpoint, or from this one",
                  "[CHECKPOINT]"},
                 {"--detach", &arguments->detach, "Return at once, and leave the run going"},
                 {"--dry-run", &arguments->dryRun, "Check the config, and predict memory and traffic; write nothing"},
                 jsonOption(arguments->json),
                 {"--hostfile", &spec.hostfile, "Hosts that share RUN, as lines of 'NAME slots=N'", "FILE"}}),
            [arguments] { return train(*arguments); }};
}

} // namespace shardscope::cli
