#include "app/cli/commands.h"
#include "app/cli/request.h"
#include "engine/conversion/planning.h"
#include "engine/runs/launchers/slurm.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/service/distributed_writer.h"
#include "engine/support/text.h"

namespace shardscope::cli {
namespace {

void printList(std::string_view heading, const std::vector<std::string>& lines) {
    if (!lines.empty())
        printLine(fmt::format("\n{}", heading));
    for (const std::string& line : lines)
        printLine("  " + printable(line));
}

void printDryRun(const ConversionReply& reply, bool allowLoss) {
    printLine("Would read " + printable(reply.source));
    printLine(
        fmt::format("Would write {} to {}", counted(std::ssize(reply.files), "file"), printable(reply.destination)));
    std::vector<std::vector<std::string>> rows;
    for (const OutputFile& file : reply.files)
        rows.push_back({"  " + file.name, formatBytes(file.bytes)});
    printTable(rows, "lr");
    printLine(fmt::format("\nNeeds {} of disk, and {} of memory for buffers{}", formatBytes(reply.diskBytes),
                          formatBytes(reply.memoryBytes),
                          reply.ranks > 1 ? " on each of " + counted(reply.ranks, "rank") : ""));
    printList("The loading run must use", reply.settings);
    printList(allowLoss ? "Would drop" : "Would drop, which needs --allow-loss", reply.losses);
    printList("Warnings", reply.warnings);
    if (!reply.obstacles.empty())
        printLine("\nWould stop the real run");
    printFindings(reply.obstacles);
}

void printResult(const ConversionReply& reply) {
    printLine("Read " + printable(reply.source));
    printLine(fmt::format("Wrote {} ({}, {}) in {:.2f} s{}", printable(reply.destination),
                          counted(std::ssize(reply.files), "file"), formatBytes(reply.diskBytes), reply.seconds,
                          reply.ranks > 1 ? " on " + counted(reply.ranks, "rank") : ""));
    printList("The loading run must use", reply.settings);
}

/// The options and the reporting that `merge` and `reshape` share.
template <class Request>
struct ConversionArguments {
    Request request;
    std::string memory;
    std::string replicas = "stop";
    bool noSync = false;
    bool json = false;
    bool useSlurm = false;
    SlurmOptions slurm;
    std::optional<int> nodes;

    std::vector<Option> with(std::vector<Option> options) {
        WriteOptions& write = request.write;
        options.insert(
            options.end(),
            {{"--dry-run", &write.dryRun, "Print the files, the needs and what is dropped, and write nothing"},
             {"--force", &write.force, "Replace the checkpoint in the destination, once the new one is whole"},
             {"--allow-loss", &write.allowLoss, "Write even if weights or optimizer state are dropped"},
             {"--replicas", &replicas, "When copies that should be equal differ", "stop|first|mean"},
             {"--memory", &memory, "The most memory for buffers, such as 64M", "SIZE"},
             {"--no-sync", &noSync, "Do not wait until the output is on the disk"},
             jsonOption(json),
             {"--ranks", &write.ranks, "Processes that share the writing; by default one for each host"},
             {"--hostfile", &write.hostfile, "Hosts that mpirun starts them on; all see the same paths", "FILE"},
             {"--slurm", &useSlurm, "Start them with srun, in this Slurm job or else in a new one"},
             {"--nodes", &nodes, "Slurm nodes; by default this Slurm job's, or one"},
             {"--slurm-partition", &slurm.partition, "Slurm partition", "NAME"},
             {"--time", &slurm.time, "Slurm time limit", "LIMIT"},
             {"--account", &slurm.account, "Slurm account", "NAME"}});
        return withOpenOptions(std::move(options), request.source);
    }

    int run() {
        request.write.sync = !noSync;
        request.write.replicas = enumFromName<ReplicaChoice>(replicas);
        if (!memory.empty())
            request.write.memory = parseBytes(memory);
        slurm.nodes = nodes.value_or(nodesOfSlurmJob());
        if (useSlurm)
            request.write.slurm = slurm;
        else if (nodes || !(slurm.partition + slurm.time + slurm.account).empty())
            refuse("--nodes, --slurm-partition, --time and --account need --slurm");
        const ConversionReply reply = perform(request);
        for (const std::string& dropped : reply.written ? reply.losses : std::vector<std::string>())
            printNotice("dropped: " + dropped);
        for (const std::string& warning : reply.written ? reply.warnings : std::vector<std::string>())
            printNotice("warning: " + warning);
        json            ? printJson(toJson(reply))
        : reply.written ? printResult(reply)
                        : printDryRun(reply, request.write.allowLoss);
        return reply.obstacles.empty() ? 0 : 1;
    }
};

} // namespace

Command mergeCommand() {
    const auto state = std::make_shared<ConversionArguments<MergeRequest>>();
    const auto shardSize = std::make_shared<std::string>();
    MergeRequest& request = state->request;
    return {"merge", "Join the shards into full tensors",
            state->with({{"SRC", &request.source.path, "The checkpoint"},
                         {"OUT", &request.destination, "x.safetensors, x.pt, or a folder for Hugging Face shards"},
                         {"--optimizer", &request.optimizer, "Also write the optimizer's moments"},
                         {"--dtype", &request.dtype,
                          "The type of floating tensors (default fp32); dequantizes a quantized model",
                          "fp32|bf16|fp16|float64"},
                         {"--max-shard-size", shardSize.get(), "The size of a folder's shards (default 5GB)", "SIZE"},
                         {"--trainable-only", &request.trainableOnly, "Leave out frozen parameters and buffers"},
                         {"--drop-tied", &request.dropTied, "Write a tied weight under its first name only"}}),
            [state, shardSize] {
                if (!shardSize->empty())
                    state->request.maxShardSize = parseBytes(*shardSize);
                return state->run();
            }};
}

Command reshapeCommand() {
    const auto state = std::make_shared<ConversionArguments<ReshapeRequest>>();
    ReshapeRequest& request = state->request;
    std::vector<std::string> formats;
    for (const WritableFormat& format : writableFormats())
        formats.push_back(format.name);
    return {"reshape", "Write a checkpoint for other ranks, another ZeRO stage or another format",
            state->with(withDegrees(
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
                 {"--partition", &request.partition,
                  "Pipeline stages: uniform, parameters, or first layers such as 0,3,7", "HOW"},
                 {"--set", &request.set,
                  "A hyperparameter that the source does not record, such as lr=1e-5; may be repeated", "KEY=VALUE"}},
                request, "the output")),
            [state] {
                // `train` uses --partition for Slurm's partition, so users may confuse the two.
                const std::string how = lowerCase(state->request.partition);
                if (state->useSlurm && !how.empty() && how != "uniform" && how != "parameters" &&
                    how.find(',') == how.npos)
                    refuse("--partition divides a pipeline's layers; for Slurm's, give --slurm-partition");
                return state->run();
            }};
}

} // namespace shardscope::cli
