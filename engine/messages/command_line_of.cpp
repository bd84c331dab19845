#include "engine/messages/jobs.h"
#include "engine/support/text.h"

#include <algorithm>
#include <set>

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
        addEdits(source);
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
    /// Edits without an option of their own go into `--edits`, which also takes the text of a list.
    void addEdits(const CheckpointRef& source) {
        Json::Array listed;
        std::set<std::string> named;
        for (const Edit& edit : source.edits)
            if (!optionValueOf(edit))
                named.insert(edit.from.begin(), edit.from.end());
        for (const EditInput& input : source.inputs)
            add("--input", named.contains(input.name) ? input.name + '=' + input.path : "");
        const auto flush = [&] {
            add("--edits", listed.empty() ? "" : toText(editsFileOf(std::exchange(listed, {}))));
        };
        for (const Edit& edit : source.edits) {
            const auto input = edit.from.size() == 1
                                   ? std::ranges::find(source.inputs, edit.from.front(), &EditInput::name)
                                   : source.inputs.end();
            const std::optional<std::string> value = optionValueOf(edit);
            if (!value || (edit.edit == EditKind::Take && input == source.inputs.end())) {
                listed.push_back(entryOf(edit));
                continue;
            }
            flush();
            const std::string flag = optionOf(edit.edit);
            value->empty() ? add(flag, true) : add(flag, *value);
            add("--from", input == source.inputs.end() ? "" : input->path);
        }
        flush();
    }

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
    const bool isEdit = reshape.format == sameFormat;
    Words words(isEdit ? "edit" : "reshape", reshape.source.path, reshape.destination);
    words.add("--like", reshape.like);
    words.add("--format", isEdit ? "" : reshape.format);
    words.add("--precision", reshape.precision);
    forEachDegree(reshape,
                  [&](const ParallelAxis& axis, std::optional<int> degree) { words.add(axis.flag(), degree); });
    words.add("--zero-stage", reshape.zeroStage);
    words.add("--sub-group-size", reshape.subGroupSize);
    words.add("--max-group-size", reshape.maxGroupSize);
    words.add("--mics-shard-size", reshape.micsShardSize);
    words.add("--plain", reshape.plain);
    words.add("--transformer-impl", reshape.transformerImpl);
    words.add("--keep-names", reshape.keepNames);
    words.add("--partition", reshape.partition);
    return words.finish(reshape.source, reshape.write);
}

} // namespace

std::string commandLineOf(const Conversion& conversion) {
    return conversion.visit([](const auto& request) { return spell(request); });
}

} // namespace shardscope
