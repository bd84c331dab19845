#include "app/cli/commands.h"
#include "app/cli/conversion_arguments.h"
#include "engine/formats/open.h"
#include "engine/service/analysis_operations.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/support/text.h"

namespace shardscope::cli {
namespace {

std::vector<Option> sourceAndCopy(ReshapeRequest& request) {
    request.format = sameFormat;
    return {{"SRC", &request.source.path, "The checkpoint, which is never changed"},
            {"DST", &request.destination, "The folder or file to create"}};
}

struct AverageCommand : ConversionCommand<MergeRequest> {
    std::vector<std::string> paths;
    std::string weights;
    std::optional<double> decay;
    std::optional<Index> last;

    /// A folder of several checkpoints stands for all of them only if it is given alone.
    std::vector<std::string> sources() const {
        std::vector<std::string> listed = paths;
        if (paths.size() == 1 && fs::is_directory(paths.front())) {
            const std::vector<fs::path> steps = listCheckpoints(paths.front());
            listed.assign(steps.begin(), steps.end());
        }
        // A shell's * puts checkpoint-1000 before checkpoint-500.
        if ((decay || last || request.optimizer) && std::ranges::is_sorted(listed) &&
            !std::ranges::is_sorted(listed, naturalLess))
            refuse("the checkpoints are in alphabetical order, as a shell's * lists them, and not in that of their "
                   "steps. Give their folder instead, or list them oldest first");
        if (last && (*last < 2 || *last > std::ssize(listed)))
            refuse("--last takes 2 or more, up to the {} given", counted(std::ssize(listed), "checkpoint"));
        listed.erase(listed.begin(), listed.end() - last.value_or(std::ssize(listed)));
        if (listed.size() < 2)
            refuse("an average needs two or more checkpoints, or a folder that holds them");
        return listed;
    }

    std::vector<double> weightsFor(std::size_t count) const {
        if (decay && !weights.empty())
            refuse("give --weights or --ema, not both");
        return decay ? exponentialWeights(*decay, count)
                     : fromJson<std::vector<double>>(parseJson('[' + weights + ']', "--weights"));
    }

    int run() {
        if (request.destination.empty())
            refuse("give the output with --out");
        arguments.finish();
        std::vector<std::string> others = sources();
        Edit edit{.edit = EditKind::Average, .weights = weightsFor(others.size())};
        request.source.path = others.back();
        others.pop_back();
        for (const std::string& path : others)
            edit.from.push_back(inputNameFor(path, request.source.inputs));
        request.source.edits.insert(request.source.edits.begin(), std::move(edit));
        return arguments.report(perform(request));
    }
};

int repair(ConversionCommand<ReshapeRequest>& command) {
    ConversionArguments& arguments = command.arguments;
    arguments.finish(true);
    const RepairReply repair = perform(RepairRequest{command.request.source, arguments.edits.from});
    const Json::Object findings{{"fixed", toJson(repair.fixed)}, {"remaining", toJson(repair.remaining)}};
    if (!repair.remaining.empty()) {
        arguments.json ? printJson(findings) : printFindings(repair.remaining);
        fail("nothing was written, as the checkpoint would still not be healthy: {}. {}",
             repair.remaining.front().message, repair.remaining.front().advice);
    }
    if (!arguments.json) {
        printLine(repair.fixed.empty() ? "The doctor finds nothing to repair." : "Found");
        for (const Finding& finding : repair.fixed)
            printLine(fmt::format("  {} [{}]", finding.message, finding.code));
        printLine();
    }
    command.request.source = repair.repaired;
    return arguments.report(perform(command.request), findings);
}

} // namespace

Command editCommand() {
    const auto state = std::make_shared<ConversionCommand<ReshapeRequest>>();
    return {"edit", "Write an edited checkpoint in the same format and layout",
            state->arguments.with(sourceAndCopy(state->request)), [state] {
                state->arguments.finish();
                if (state->request.source.edits.empty())
                    refuse("no edit is given; `shardscope edit --help` lists them");
                return state->arguments.report(perform(state->request));
            }};
}

Command averageCommand() {
    const auto state = std::make_shared<AverageCommand>();
    return {
        "average", "Average the weights of several checkpoints",
        state->arguments.with(withMergeOptions(
            {{"SRC", &state->paths, "The checkpoints, oldest first, or one folder that holds them"},
             {"--out", &state->request.destination, "x.safetensors, x.pt, or a folder for Hugging Face shards", "OUT"},
             {"--weights", &state->weights, "A weight for each checkpoint, such as 1,2,3; they are normalised", "LIST"},
             {"--ema", &state->decay, "Weigh them as an exponential moving average with this decay", "DECAY"},
             {"--last", &state->last, "Use only the newest N of them", "N"}},
            state->request)),
        [state] { return state->run(); }};
}

Command repairCommand() {
    const auto state = std::make_shared<ConversionCommand<ReshapeRequest>>();
    std::vector<Option> options = state->arguments.with(sourceAndCopy(state->request));
    std::ranges::find(options, "--from", &Option::name)->help =
        "An earlier checkpoint that supplies what cannot be repaired";
    return {"repair", "Write a checkpoint with the fixes that the doctor proposes", std::move(options),
            [state] { return repair(*state); }};
}

} // namespace shardscope::cli
