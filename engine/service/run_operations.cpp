#include "engine/service/run_operations.h"

#include "engine/runs/config/examples.h"
#include "engine/runs/health/health.h"
#include "engine/runs/launch/run_plan.h"
#include "engine/runs/launch/script_run.h"
#include "engine/runs/watch/compression.h"
#include "engine/runs/watch/history.h"
#include "engine/runs/watch/run_list.h"
#include "engine/runs/watch/status.h"

namespace shardscope {
namespace {

fs::path homeFolder() {
    const fs::path home = environmentValue("HOME");
    return home.empty() ? fs::current_path() : home;
}

/// No shell has seen what is typed into a form.
RunSpec withHomeExpanded(RunSpec spec) {
    for (std::string* path :
         {&spec.out, &spec.hostfile, spec.resume ? &*spec.resume : nullptr,
          spec.script ? &spec.script->folder : nullptr, spec.script ? &spec.script->checkpoints : nullptr})
        if (path && path->starts_with("~/"))
            *path = (homeFolder() / path->substr(2)).string();
    return spec;
}

} // namespace

RunPlan handle(const PlanRunRequest& request, Context&) {
    return planRun(withHomeExpanded(request.spec));
}

RunStatus handle(const StartRunRequest& request, Context&) {
    const RunSpec spec = withHomeExpanded(request.spec);
    const RunFolder run(spec.out);
    launchDetached(run, addAttempt(spec, planRun(spec)));
    return statusOf(run);
}

RunStatus handle(const RunStatusRequest& request, Context& context) {
    return fullStatusOf(request.run, context.task);
}

RunStatus handle(const SteerRunRequest& request, Context& context) {
    const RunStatus status = steer(RunFolder(request.run), request.action, request.wait, context.task);
    return status.script && request.wait ? fullStatusOf(request.run, context.task) : status;
}

JoinRunReply handle(const JoinRunRequest& request, Context&) {
    return joinRun(request);
}

RunLayersReply handle(const RunLayersRequest& request, Context& context) {
    return reportOnLayers(request, context.task);
}

RunLogReply handle(const RunLogRequest& request, Context&) {
    return readRunLog(request);
}

RunsReply handle(const RunsRequest& request, Context& context) {
    return listRuns(request.folder, context.task);
}

TimelineReply handle(const TimelineRequest& request, Context& context) {
    return reportOnTimeline(request, context.task);
}

RunReport handle(const RunReportRequest& request, Context& context) {
    return reportOnRun(request.run, request.window, context.task, request.tags);
}

CompressionReport handle(const CompressionRequest& request, Context& context) {
    if (!request.run.empty() && RunFolder(request.run).attemptCount() > 0)
        return reportOnCompression(request, context.task);
    // Other trainers record no errors as they go, so their checkpoints are all that there is.
    const CheckpointRef checkpoint = request.run.empty() ? request.checkpoint : CheckpointRef{request.run};
    return compressionOf(*context.open(checkpoint), request, context.task);
}

RunPresetsReply handle(const RunPresetsRequest& request, Context&) {
    const fs::path data = environmentValue("XDG_DATA_HOME");
    const fs::path examples = (data.empty() ? homeFolder() / ".local/share" : data) / "shardscope/examples";
    unpackExamples(examples);
    const fs::path parent = request.beside.empty()
                                ? homeFolder() / "shardscope-runs"
                                : RunFolder(withHomeExpanded({request.beside}).out).path().parent_path();
    int number = 1;
    while (fs::exists(parent / fmt::format("run-{}", number)))
        ++number;
    return {examplePresets(examples), (parent / fmt::format("run-{}", number)).string()};
}

ConfigText handle(const ConfigFileRequest& request, Context&) {
    const fs::path path = fs::absolute(request.path);
    if (request.text) {
        const fs::path from = request.folder.empty() ? fs::current_path() : fs::path(request.folder);
        replaceFile(fs::weakly_canonical(path), moveConfigText(*request.text, from, path.parent_path()));
    }
    return {path.string(), readText(path, 1 << 20)};
}

} // namespace shardscope
