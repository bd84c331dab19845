#include "engine/service/installation.h"

#include "engine/checkpoint/formats/format.h"
#include "engine/runs/installed_worker.h"
#include "engine/runs/launch/mpirun.h"
#include "engine/runs/launch/run_plan.h"
#include "engine/support/portable_copy.h"
#include "engine/support/text.h"
#include "kernels/instruction_sets.h"

namespace shardscope {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view workerPrefix = "shardscope-worker: ";

std::string describeFormats(bool written) {
    std::vector<std::string> names;
    for (const Format& format : formats())
        if (!written || format.write != nullptr)
            names.emplace_back(format.name);
    return join(names, ", ");
}

std::vector<std::string> describeTraining() {
    const std::optional<fs::path> worker = findSiblingProgram("shardscope-worker");
    if (!worker)
        return {"training: not installed (package shardscope-training)"};
    const CapturedOutput answer = runAndCapture({.arguments = {*worker, "--version"}}, 120s);
    if (!answer.status || !answer.status->succeeded())
        return {fmt::format("training: {}, which does not start: {}", worker->string(), trimmed(answer.text))};
    std::vector<std::string> lines = split(trimmed(answer.text), '\n');
    lines[0] = fmt::format("training: {} ({})", worker->string(), lines[0]);
    return lines;
}

/// Empty if all is well. The form plans a run at every keystroke, so a good answer is kept.
std::string libtorchProblem() {
    static std::atomic<bool> found = false;
    const std::optional<fs::path> worker = findWorker();
    if (found || !worker || !fs::exists(workerBehind(*worker)) || worker->filename() != "shardscope-worker")
        return {};
    const CapturedOutput answer = runAndCapture({.arguments = {*worker, "--libtorch"}}, 120s);
    if (answer.status && answer.status->succeeded()) {
        found = true;
        return {};
    }
    const std::string_view text = trimmed(answer.text);
    return text.starts_with(workerPrefix) ? std::string(text.substr(workerPrefix.size()))
                                          : fmt::format("{} does not start: {}", worker->string(), text);
}

} // namespace

std::string describeInstallation() {
    const std::optional<fs::path> window = findSiblingProgram("shardscope-gui");
    return join({fmt::format("shardscope {}", programVersion()),
                 fmt::format("program: {}{}", executablePath().string(), runsFromPortableCopy() ? " (portable)" : ""),
                 "reads: " + describeFormats(false), "writes: " + describeFormats(true),
                 "CPU kernels: " + kernels::describeInstructionSets(),
                 "window: " + (window ? window->string() : "not installed (package shardscope-gui)"),
                 join(describeTraining(), "\n")},
                "\n");
}

RunPlan planInstalledRun(const RunSpec& spec) {
    RunPlan plan = planRun(spec);
    for (Finding& finding : plan.findings)
        if (finding.code == "no_worker")
            finding.advice = "Install the package shardscope-training, or build with SHARDSCOPE_TRAINING on.";
    if (std::string problem = libtorchProblem(); !problem.empty()) {
        plan.findings.insert(plan.findings.begin(), {Severity::Error, "no_libtorch", std::move(problem)});
        plan.ready = false;
    }
    return plan;
}

} // namespace shardscope
