#include "engine/formats/companions.h"

#include "engine/formats/common/model_files.h"
#include "engine/formats/common/own_metadata.h"
#include "engine/formats/common/target_builder.h"
#include "engine/formats/megatron/megatron.h"
#include "engine/formats/registry.h"
#include "engine/formats/trainers/full_state.h"
#include "engine/formats/trainers/resume_files.h"
#include "engine/formats/trainers/saved_models.h"
#include "engine/formats/trainers/trainer_folder.h"
#include "engine/formats/trainers/training_arguments.h"
#include "engine/formats/trainers/verl_step.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <unordered_set>

namespace shardscope {
namespace {

/// Another sharded checkpoint would stay cut for the old ranks.
bool isShardedCheckpoint(const Location& folder) {
    const Format* format = formatOf(Listing::of(folder));
    return format && isSharded(*format);
}

class Carrier {
public:
    explicit Carrier(TargetBuilder& builder)
        : m_builder(builder), m_source(builder.source), m_output(builder.target.layout),
          m_amongShards(m_output.tag.empty() ? "" : m_output.tag + "/") {
        for (const File& file : m_output.files)
            m_taken.insert(file.name);
    }

    void run() {
        if (!m_source.history.empty())
            m_builder.appendBytes(m_builder.addFile(m_amongShards + std::string(editsRecordFile)),
                                  toText(editsFileOf(m_source.history), true) + '\n');
        const bool isFirst = !m_source.trainer || m_source.trainer->modelNumber == 0;
        for (const auto& [name, path] : isFirst ? modelFilesOf(m_source) : ModelFiles())
            if (!m_builder.copies(path))
                copy((m_source.trainer ? "" : m_amongShards) + name, path);
        // What another trainer resumes from means nothing to Megatron.
        if (megatron::isFormat(m_output.format) && !megatron::isFormat(m_source.format))
            return;
        // A model's folder also holds its weights for other frameworks, its licence and so on.
        if (!m_source.trainer && (m_source.companions.empty() || !isSharded(formatNamed(m_source.format))))
            return;
        std::map<int, Location> randomStates;
        const bool keepsRanks = m_output.topology == m_source.topology;
        for (const Companion& companion : m_source.companions) {
            const bool isAround = m_source.trainer && !companion.liesInTag;
            const std::string name = (isAround ? "" : m_amongShards) + companion.name;
            if (const std::optional<int> rank = randomStateRankOf(companion.name); rank && isAround && !keepsRanks)
                randomStates.emplace(*rank, companion.location);
            else if (m_builder.copies(companion.location) || (!keepsRanks && namesOneRank(companion.name)) ||
                     isInOldForm(companion))
                continue;
            else if (!companion.location.isFolder())
                copy(name, companion.location);
            else if (!isShardedCheckpoint(companion.location))
                copyFolder(name, companion.location);
        }
        if (!isOfHuggingFace(m_source))
            return;
        dealRandomStates(m_builder, randomStates);
        addSchedulerAndScaler(m_builder);
        requireTrainerSettings(m_builder);
    }

private:
    /// The new loader would take such a file for its own.
    bool isInOldForm(const Companion& companion) const {
        if (!m_source.trainer || m_source.format == m_output.format)
            return false;
        return namesSavedOptimizer(companion.name) ||
               (m_output.format == plainFormat && isModelCopy(m_source, companion) &&
                !companion.name.starts_with("adapter_model."));
    }

    void copy(const std::string& name, const Location& path) {
        if (path.isFile() && !isUnusableModelCopy(m_source, path.name()) && m_taken.insert(name).second)
            m_builder.addCopy(name, path);
    }

    /// A link to a folder is not followed, as it may lead in a circle.
    void copyFolder(const std::string& name, const Location& folder) {
        for (const FolderEntry& entry : folder.list()) {
            if (!entry.isFolder)
                copy(name + '/' + entry.name, folder / entry.name);
            else if (!entry.isLink)
                copyFolder(name + '/' + entry.name, folder / entry.name);
        }
    }

    TargetBuilder& m_builder;
    const Layout& m_source;
    const Layout& m_output;
    std::string m_amongShards;
    std::unordered_set<std::string> m_taken;
};

} // namespace

void listCompanions(Layout& layout, const Listing& listing) {
    const bool isOwnFolder = listing.folder == layout.folder;
    std::unordered_set<std::string_view> read;
    if (!isOwnFolder)
        read.insert(layout.tag);
    for (const File& file : layout.files)
        if (isOwnFolder)
            read.insert(std::string_view(file.name).substr(0, file.name.find('/')));
    for (const TagMarker& marker : tagMarkers())
        read.insert(marker.file);
    read.insert(editsRecordFile);
    const auto add = [&](const std::string& name, const Location& path) {
        // DCP leaves an empty data file for a rank that has nothing to save.
        if (!name.starts_with('.') && !read.contains(name) && !name.ends_with(".distcp"))
            layout.companions.push_back({name, path, isOwnFolder && !layout.tag.empty()});
    };
    // The files in FSDP's folders go with those folders.
    for (const auto& [name, path] : listing.files)
        if (name.find('/') == std::string::npos)
            add(name, path);
    for (const std::string& name : listing.folders)
        add(name, listing.folder / name);
}

void carryCompanions(TargetBuilder& builder) {
    if (builder.source.trainer && builder.source.trainer->kind == TrainerKind::Accelerate)
        nameFilesAsAccelerate(builder);
    Carrier(builder).run();
    if (writesVerlStep(builder.source, builder.target.layout.format))
        arrangeAsVerlStep(builder);
}

bool isUnusableModelCopy(const Layout& layout, const std::string& name) {
    return std::ranges::any_of(layout.findings, [&](const Finding& finding) {
        return finding.code == finding::damagedModelCopy && finding.file == name;
    });
}

bool isModelCopy(const Layout& layout, const Companion& companion) {
    static const RE2 names(R"(((diffusion_)?pytorch_model(_fsdp)?|model|consolidated)(\.(fp16|bf16|fp32))?)"
                           R"((-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?)");
    // PEFT exports its adapter beside the shards that hold it. Beside a plain model, an adapter is something more.
    const auto isOfPeft = [](const Tensor& tensor) { return tensor.name.starts_with("base_model."); };
    return RE2::FullMatch(companion.name, names) ||
           (companion.name.starts_with("adapter_model.") && std::ranges::any_of(layout.tensors, isOfPeft));
}

} // namespace shardscope
