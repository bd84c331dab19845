#include "app/cli/conversion_arguments.h"

#include "engine/models/split_rules.h"
#include "engine/runs/launchers/slurm.h"
#include "engine/support/text.h"

namespace shardscope::cli {
namespace {

void printList(std::string_view heading, const std::vector<std::string>& lines) {
    if (!lines.empty())
        printLine(fmt::format("\n{}", heading));
    for (const std::string& line : lines)
        printLine("  " + printable(line));
}

/// The first layer of each kind stands for the others.
std::vector<std::string> linesOf(const std::vector<MappedTensors>& mapping) {
    std::vector<std::string> lines;
    std::set<std::string> kinds;
    for (const MappedTensors& mapped : mapping)
        if (kinds.insert(patternFor(mapped.sources.front())).second)
            lines.push_back(fmt::format("{} -> {}{}", join(mapped.sources, ", "), join(mapped.targets, ", "),
                                        mapped.change.empty() ? "" : " (" + mapped.change + ")"));
    return lines;
}

void printDryRun(const ConversionReply& reply, bool allowLoss) {
    printLine("Would read " + printable(reply.source));
    printLine(
        fmt::format("Would write {} to {}", counted(std::ssize(reply.files), "file"), printable(reply.destination)));
    std::vector<std::vector<std::string>> rows;
    for (const OutputFile& file : reply.files)
        rows.push_back({"  " + file.name, formatBytes(file.bytes)});
    printTable(rows, "lr");
    printLine(fmt::format("\nNeeds {} of disk, and {} of memory{}", formatBytes(reply.diskBytes),
                          formatBytes(reply.memoryBytes),
                          reply.ranks > 1 ? " on each of " + counted(reply.ranks, "rank") : ""));
    printList(reply.written ? "Changed" : "Would change", reply.changes);
    printList("Would map, and the other layers alike", linesOf(reply.mapping));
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
    printList(reply.written ? "Changed" : "Would change", reply.changes);
    printList("The loading run must use", reply.settings);
}

} // namespace

std::vector<Option> ConversionArguments::with(std::vector<Option> options) {
    std::ranges::move(edits.options(), std::back_inserter(options));
    options.insert(
        options.end(),
        {{"--dry-run", &m_write.dryRun, "Print the files, the needs and what is dropped, and write nothing"},
         {"--force", &m_write.force, "Replace the checkpoint in the destination, once the new one is whole"},
         {"--allow-loss", &m_write.allowLoss, "Write even if weights or optimizer state are dropped"},
         {"--replicas", &m_replicas, "When copies that should be equal differ", "stop|first|mean"},
         {"--memory", &m_memory, "The most memory for the process, such as 512M; it says so if it needs more", "SIZE"},
         {"--no-sync", &m_noSync, "Do not wait until the output is on the disk"},
         jsonOption(json),
         {"--ranks", &m_write.ranks, "Processes that share the writing; by default one for each host"},
         {"--hostfile", &m_write.hostfile, "Hosts that mpirun starts them on; all see the same paths", "FILE"},
         {"--slurm", &useSlurm, "Start them with srun, in this Slurm job or else in a new one"},
         {"--nodes", &m_nodes, "Slurm nodes; by default this Slurm job's, or one"},
         {"--slurm-partition", &m_slurm.partition, "Slurm partition", "NAME"},
         {"--time", &m_slurm.time, "Slurm time limit", "LIMIT"},
         {"--account", &m_slurm.account, "Slurm account", "NAME"}});
    return withOpenOptions(std::move(options), m_source);
}

void ConversionArguments::finish(bool usesFrom) {
    edits.finish();
    if (!usesFrom && !edits.from.empty() && std::ranges::count(m_source.edits, EditKind::Take, &Edit::edit) == 0)
        refuse("--from belongs to a --take, and none is given");
    m_write.sync = !m_noSync;
    m_write.replicas = enumFromName<ReplicaChoice>(m_replicas);
    if (!m_memory.empty())
        m_write.memory = parseBytes(m_memory);
    m_slurm.nodes = m_nodes.value_or(nodesOfSlurmJob());
    if (useSlurm)
        m_write.slurm = m_slurm;
    else if (m_nodes || !(m_slurm.partition + m_slurm.time + m_slurm.account).empty())
        refuse("--nodes, --slurm-partition, --time and --account need --slurm");
}

int ConversionArguments::report(const ConversionReply& reply, const Json::Object& more) const {
    for (const std::string& dropped : reply.written ? reply.losses : std::vector<std::string>())
        printNotice("dropped: " + dropped);
    for (const std::string& warning : reply.written ? reply.warnings : std::vector<std::string>())
        printNotice("warning: " + warning);
    Json all = toJson(reply);
    for (const auto& [key, value] : more)
        all.set(key, value);
    json ? printJson(all) : reply.written ? printResult(reply) : printDryRun(reply, m_write.allowLoss);
    return reply.obstacles.empty() ? 0 : 1;
}

std::vector<Option> withMergeOptions(std::vector<Option> options, MergeRequest& request) {
    const auto setShardSize = [&request](const std::string& size) { request.maxShardSize = parseBytes(size); };
    options.insert(
        options.end(),
        {{"--optimizer", &request.optimizer, "Also write the optimizer's moments"},
         {"--dtype", &request.dtype, "The type of floating tensors (default fp32); dequantizes a quantized model",
          "fp32|bf16|fp16|float64"},
         {"--max-shard-size", Action{setShardSize}, "The size of a folder's shards (default 5GB)", "SIZE"},
         {"--trainable-only", &request.trainableOnly, "Leave out frozen parameters and buffers"},
         {"--drop-tied", &request.dropTied, "Write a tied weight under its first name only"}});
    return options;
}

} // namespace shardscope::cli
