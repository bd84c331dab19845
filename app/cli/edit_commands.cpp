#include "app/cli/commands.h"
#include "app/cli/conversion_arguments.h"
#include "engine/service/analysis_operations.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/service/edit_operations.h"

namespace shardscope::cli {
namespace {

std::vector<Option> sourceAndCopy(ReshapeRequest& request) {
    request.format = sameFormat;
    return {{"SRC", &request.source.path, "The checkpoint, which is never changed"},
            {"DST", &request.destination, "The folder or file to create"}};
}

struct AverageCommand : ConversionCommand<MergeRequest> {
    AverageRequest average;
    std::string weights;

    int run() {
        if (request.destination.empty())
            refuse("give the output with --out");
        arguments.finish();
        average.checkpoint = request.source;
        average.weights = fromJson<std::vector<double>>(parseJson('[' + weights + ']', "--weights"));
        average.keepsOptimizer = request.optimizer;
        request.source = perform(average);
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
            {{"SRC", &state->average.paths, "The checkpoints, oldest first, or one folder that holds them"},
             {"--out", &state->request.destination, "x.safetensors, x.pt, or a folder for Hugging Face shards", "OUT"},
             {"--weights", &state->weights, "A weight for each checkpoint, such as 1,2,3; they are normalised", "LIST"},
             {"--ema", &state->average.ema, "Weigh them as an exponential moving average with this decay", "DECAY"},
             {"--last", &state->average.last, "Use only the newest N of them", "N"}},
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
