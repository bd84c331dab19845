#include "engine/service/edit_operations.h"

#include "engine/formats/open.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

std::vector<std::string> sourcesOf(const AverageRequest& request) {
    std::vector<std::string> paths = request.paths;
    if (paths.size() == 1 && Location(paths.front()).isFolder()) {
        const std::vector<fs::path> steps = listCheckpoints(paths.front());
        paths.assign(steps.begin(), steps.end());
    }
    // A shell's * puts checkpoint-1000 before checkpoint-500.
    if ((request.ema || request.last || request.keepsOptimizer) && std::ranges::is_sorted(paths) &&
        !std::ranges::is_sorted(paths, naturalLess))
        refuse("the checkpoints are in alphabetical order, as a shell's * lists them, and not in that of their steps. "
               "Give their folder instead, or list them oldest first");
    if (request.last && (*request.last < 2 || *request.last > std::ssize(paths)))
        refuse("--last takes 2 or more, up to the {} given", counted(std::ssize(paths), "checkpoint"));
    paths.erase(paths.begin(), paths.end() - request.last.value_or(std::ssize(paths)));
    if (paths.size() < 2)
        refuse("an average needs two or more checkpoints, or a folder that holds them");
    return paths;
}

} // namespace

CheckpointRef handle(const AverageRequest& request, Context&) {
    if (request.ema && !request.weights.empty())
        refuse("give --weights or --ema, not both");
    std::vector<std::string> paths = sourcesOf(request);
    Edit edit{.edit = EditKind::Average,
              .weights = request.ema ? exponentialWeights(*request.ema, paths.size()) : request.weights};
    CheckpointRef averaged = request.checkpoint;
    averaged.path = paths.back();
    paths.pop_back();
    for (const std::string& path : paths)
        edit.from.push_back(inputNameFor(path, averaged.inputs));
    averaged.edits.insert(averaged.edits.begin(), std::move(edit));
    return averaged;
}

ParsedEdits handle(const ParseEditsRequest& request, Context&) {
    return {readEdits(request.list)};
}

std::vector<Edit> readEdits(const Attachment& list) {
    const std::string origin = list.file.empty() ? "the list of edits" : list.file;
    const Json json = parseJson(list.read(), origin);
    try {
        return parseEdits(json);
    } catch (const Error& error) {
        refuse("{}: {}", origin, error.what());
    }
}

} // namespace shardscope
