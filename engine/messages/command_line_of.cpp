#include "engine/messages/jobs.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

class Words {
public:
    Words(std::string_view command, const std::string& source, const std::string& destination)
        : m_text(fmt::format("shardscope {} {} {}", command, pathWord(source), pathWord(destination))) {}

    void add(std::string_view flag, bool set) {
        if (set)
            m_text += fmt::format(" {}", flag);
    }
    void add(std::string_view flag, const std::string& value) {
        if (!value.empty())
            m_text += fmt::format(" {} {}", flag, shellQuoted(value));
    }
    void add(std::string_view flag, std::optional<Index> value) {
        if (value)
            m_text += fmt::format(" {} {}", flag, *value);
    }

    std::string finish(const CheckpointRef& source, const WriteOptions& write) {
        for (const std::string& folder : source.otherFolders)
            add("--with", folder);
        add("--rules", source.rules.spelling());
        add("--names", source.names.spelling());
        add("--model", source.model);
        add("--base", source.base);
        add("--replicas", write.replicas == ReplicaChoice::Stop ? std::string() : nameOf(write.replicas));
        add("--memory", write.memory);
        add("--ranks", write.ranks);
        add("--hostfile", write.hostfile);
        if (const std::optional<SlurmOptions>& slurm = write.slurm) {
            add("--slurm", true);
            add("--nodes", std::optional<Index>(slurm->nodes));
            add("--slurm-partition", slurm->partition);
            add("--time", slurm->time);
            add("--account", slurm->account);
        }
        add("--allow-loss", write.allowLoss);
        add("--no-sync", !write.sync);
        add("--force", write.force);
        add("--dry-run", write.dryRun);
        return m_text;
    }

private:
    static std::string pathWord(const std::string& path) {
        return shellQuoted(path.starts_with('-') ? "./" + path : path);
    }

    std::string m_text;
};

std::string spell(const MergeRequest& merge) {
    Words words("merge", merge.source.path, merge.destination);
    words.add("--optimizer", merge.optimizer);
    words.add("--dtype", merge.dtype);
    words.add("--max-shard-size", merge.maxShardSize);
    words.add("--trainable-only", merge.trainableOnly);
    words.add("--drop-tied", merge.dropTied);
    return words.finish(merge.source, merge.write);
}

std::string spell(const ReshapeRequest& reshape) {
    Words words("reshape", reshape.source.path, reshape.destination);
    words.add("--like", reshape.like);
    words.add("--format", reshape.format);
    words.add("--precision", reshape.precision);
    forEachDegree(reshape,
                  [&](const ParallelAxis& axis, std::optional<int> degree) { words.add(axis.flag(), degree); });
    words.add("--zero-stage", reshape.zeroStage);
    words.add("--sub-group-size", reshape.subGroupSize);
    words.add("--max-group-size", reshape.maxGroupSize);
    words.add("--mics-shard-size", reshape.micsShardSize);
    words.add("--plain", reshape.plain);
    words.add("--partition", reshape.partition);
    for (const std::string& setting : reshape.set)
        words.add("--set", setting);
    return words.finish(reshape.source, reshape.write);
}

} // namespace

std::string commandLineOf(const Conversion& conversion) {
    return conversion.visit([](const auto& request) { return spell(request); });
}

} // namespace shardscope
