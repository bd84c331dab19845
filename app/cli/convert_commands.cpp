#include "app/cli/commands.h"
#include "app/cli/conversion_arguments.h"
#include "engine/conversion/planning.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/support/text.h"

namespace shardscope::cli {

Command mergeCommand() {
    const auto state = std::make_shared<ConversionCommand<MergeRequest>>();
    MergeRequest& request = state->request;
    return {"merge", "Join the shards into full tensors",
            state->arguments.with(withMergeOptions(
                {{"SRC", &request.source.path, "The checkpoint"},
                 {"OUT", &request.destination, "x.safetensors, x.pt, or a folder for Hugging Face shards"}},
                request)),
            [state] {
                state->arguments.finish();
                return state->arguments.report(perform(state->request));
            }};
}

Command reshapeCommand() {
    const auto state = std::make_shared<ConversionCommand<ReshapeRequest>>();
    ReshapeRequest& request = state->request;
    std::vector<std::string> formats;
    for (const WritableFormat& format : writableFormats())
        formats.push_back(format.name);
    return {"reshape", "Write a checkpoint for other ranks, another ZeRO stage or another format",
            state->arguments.with(withDegrees(
                {{"SRC", &request.source.path, "The checkpoint"},
                 {"DST", &request.destination, "The folder to create"},
                 {"--zero-stage", &request.zeroStage, "ZeRO stage", "0|1|2|3"},
                 {"--format", &request.format, "The format to write", join(formats, "|")},
                 {"--like", &request.like,
                  "A checkpoint of the loading run, which gives the format, sizes, precision and groups", "CHECKPOINT"},
                 {"--precision", &request.precision, "The precision of the loading run", "fp32|bf16|fp16"},
                 {"--sub-group-size", &request.subGroupSize, "The loading run's ZeRO-3 sub_group_size", "N"},
                 {"--max-group-size", &request.maxGroupSize, "The loading run's max_group_size for experts", "N"},
                 {"--mics-shard-size", &request.micsShardSize, "The loading run's mics_shard_size, for MiCS", "N"},
                 {"--plain", &request.plain, "Write for a run without the source's MiCS, ZeRO++ or AutoEP"},
                 {"--transformer-impl", &request.transformerImpl, "The layers of the Megatron run that loads it",
                  "transformer_engine|local"},
                 {"--keep-names", &request.keepNames, "Keep Megatron's names in another trainer's format"},
                 {"--partition", &request.partition,
                  "Pipeline stages: uniform, parameters, or first layers such as 0,3,7", "HOW"}},
                request, "the output")),
            [state] {
                // `train` uses --partition for Slurm's partition, so users may confuse the two.
                const std::string how = lowerCase(state->request.partition);
                if (state->arguments.useSlurm && !how.empty() && how != "uniform" && how != "parameters" &&
                    how.find(',') == how.npos)
                    refuse("--partition divides a pipeline's layers; for Slurm's, give --slurm-partition");
                state->arguments.finish();
                return state->arguments.report(perform(state->request));
            }};
}

} // namespace shardscope::cli
