#include "engine/formats/megatron/rank_files.h"

#include "engine/formats/megatron/megatron.h"
#include "engine/support/text.h"

#include <re2/re2.h>

namespace shardscope::megatron {
namespace {

std::optional<std::vector<int>> numbersOfFolder(const std::string& name) {
    for (const char* pattern : {"mp_rank_{}", "mp_rank_{}_{}", "mp_rank_{}_{}_{}"})
        if (auto numbers = matchNumbers(name, pattern); numbers && std::ranges::max(*numbers) < maxRanks)
            return numbers;
    return std::nullopt;
}

std::string rankFileIn(const std::string& folder) {
    return fmt::format("{}/{}", folder, rankFile);
}

py::Value peekAt(const Location& file) try {
    return readTorchFile(ByteSource(*file.open())).root;
} catch (const Error&) {
    return {}; // Loading it with the others reports the damage.
}

/// The models that came before Megatron core hold the same tensors under other names.
std::string coreNameOf(const std::string& name) {
    static const Renaming renaming(
        Json::Object{{R"(^language_model\.(encoder|transformer)\.final_(layer)?norm\.)", "decoder.final_layernorm."},
                     {R"(^language_model\.(encoder|transformer)\.)", "decoder."},
                     {R"(^language_model\.)", ""},
                     {R"(^word_embeddings_for_head\.)", "output_layer."},
                     {R"(\.input_norm\.)", ".input_layernorm."},
                     {R"(\.post_attention_(layer)?norm\.)", ".pre_mlp_layernorm."},
                     {R"(\.(self_)?attention\.query_key_value\.)", ".self_attention.linear_qkv."},
                     {R"(\.(self_)?attention\.dense\.)", ".self_attention.linear_proj."},
                     {R"(\.dense_h_to_4h\.)", ".linear_fc1."},
                     {R"(\.dense_4h_to_h\.)", ".linear_fc2."}});
    static const RE2 grouped(R"(\.experts\.(linear_fc[12]\.(?:weight|bias))(\d+)$)");
    if (name.ends_with(".experts.weight1"))
        refuse("{} is of the former GroupedMLP, which is read only from torch_dist; Megatron's --ckpt-convert-format "
               "torch_dist converts it",
               name);
    std::string own = name.starts_with("language_model.") || name.starts_with("word_") ? renaming(name) : name;
    RE2::Replace(&own, grouped, R"(.experts.local_experts.\2.\1)");
    return own;
}

/// What the keys show of the run's layers.
struct Spellings {
    bool fusesNorms = false;
    bool groupsExperts = false;
    /// Our outputs for a run whose layers are not known have a tensor under the key of each kind.
    bool hasBoth = false;

    std::optional<LayerImpl> impl(const std::optional<LayerImpl>& ofArgs) const {
        if (hasBoth)
            return std::nullopt;
        if (!fusesNorms && !groupsExperts && !(ofArgs && ofArgs->isTransformerEngine))
            return LayerImpl::local();
        return LayerImpl{.groupsExperts = groupsExperts};
    }
};

NamedValues entriesOf(const py::Value& stateDict, Spellings& spellings) {
    NamedValues entries;
    std::set<std::tuple<std::string, std::int32_t, Index>> views;
    for (auto& [key, value] : flattenStateDict(stateDict)) {
        spellings.fusesNorms = spellings.fusesNorms || key.ends_with(".layer_norm_weight");
        spellings.groupsExperts = spellings.groupsExperts || key.ends_with(".linear_fc1.weight0");
        std::string name = coreNameOf(key);
        if (value.isTensor() &&
            !views.emplace(plainNameOf(name), value.tensor().storage->record, value.tensor().offset).second)
            spellings.hasBoth = true;
        else
            entries.emplace_back(std::move(name), std::move(value));
    }
    return entries;
}

std::vector<NamedValues> chunksIn(const py::Value& root, Spellings& spellings) {
    if (root.find("model"))
        return {entriesOf(root["model"], spellings)};
    std::vector<NamedValues> chunks;
    while (const py::Value* chunk = root.find(fmt::format("model{}", chunks.size())))
        chunks.push_back(entriesOf(*chunk, spellings));
    return chunks;
}

/// Without args, a single further number counts the ranks of the experts if the second rank has the embedding too.
Degrees degreesOf(const Listing& listing, const py::Value& args) {
    std::vector<int> counts;
    for (const std::string& folder : listing.folders) {
        const std::vector<int> numbers = numbersOfFolder(folder).value_or(std::vector<int>());
        counts.resize(std::max(counts.size(), numbers.size()));
        for (std::size_t axis = 0; axis < numbers.size(); ++axis)
            counts[axis] = std::max(counts[axis], numbers[axis] + 1);
    }
    const bool countsExperts =
        counts.size() == 2 &&
        (args.find("pipeline_model_parallel_size")
             ? stepOf(args["pipeline_model_parallel_size"]) == 1
             : peekAt(listing.folder / rankFileIn("mp_rank_00_001"))["model"].find(embeddingName) != nullptr);
    if (countsExperts)
        counts.insert(counts.begin() + 1, 1);
    counts.resize(3, 1);
    Degrees degrees{degreeIn(args, "tensor_model_parallel_size", counts[0]),
                    degreeIn(args, "pipeline_model_parallel_size", counts[1]),
                    degreeIn(args, "expert_model_parallel_size", counts[2])};
    degrees.expertTp =
        degreeIn(args["num_experts"].truth() ? args : py::Value(), "expert_tensor_parallel_size", degrees.tp);
    return degrees;
}

void rejectOtherIterations(LayoutBuilder& builder, std::vector<RankFile>& files) {
    const auto iterationOf = [](const RankFile& each) { return trainingStepOf(each.root).value_or(0); };
    std::vector<Index> iterations;
    for (const RankFile& each : files)
        if (!each.root.isNone())
            iterations.push_back(iterationOf(each));
    const Index usual = iterations.empty() ? 0 : mostCommon(iterations);
    for (RankFile& each : files) {
        if (each.root.isNone() || iterationOf(each) == usual)
            continue;
        builder.reject(each.file, FileStatus::Damaged, "step_mismatch",
                       fmt::format("is of iteration {}, and the others of {}", iterationOf(each), usual));
        each.root = {};
    }
}

Index countIn(const NamedValues& chunk, std::optional<Index> NumberedName::* number) {
    Index count = 0;
    for (const auto& [name, value] : chunk)
        if (name.starts_with(decoderLayers))
            count = std::max(count, (NumberedName::of(name).*number).value_or(-1) + 1);
    if (count > std::ssize(chunk))
        refuse("a rank numbers its layers or experts up to {}, and holds {}", count,
               counted(std::ssize(chunk), "tensor"));
    return count;
}

/// The layers are counted in the files, so uneven and virtual stages need no arg.
void renumber(std::vector<RankFile>& files, const Degrees& degrees) {
    const std::size_t inStage = files.size() / degrees.pp;
    std::size_t virtualStages = 0;
    for (const RankFile& each : files)
        virtualStages = std::max(virtualStages, each.chunks.size());
    Index firstLayer = 0;
    for (std::size_t chunk = 0; chunk < virtualStages * degrees.pp; ++chunk) {
        Index layers = 0;
        for (RankFile& each : std::span(files).subspan(chunk % degrees.pp * inStage, inStage)) {
            each.chunks.resize(virtualStages);
            NamedValues& entries = each.chunks[chunk / degrees.pp];
            layers = std::max(layers, countIn(entries, &NumberedName::layer));
            const Index firstExpert = each.rank.ep * countIn(entries, &NumberedName::expert);
            for (auto& [name, value] : entries)
                name = keyOnRank(name, LayerImpl::local(), name.starts_with(decoderLayers) ? -firstLayer : 0,
                                 -firstExpert);
        }
        firstLayer += layers;
    }
}

} // namespace

bool recognisesTorch(const Listing& listing) {
    return listing.chosen.empty() && std::ranges::any_of(listing.folders, [&](const std::string& name) {
               return numbersOfFolder(name) && ((listing.folder / rankFileIn(name)).exists() ||
                                                (listing.folder / name / flatStateFile).exists());
           });
}

std::vector<RankFile> loadRankFiles(LayoutBuilder& builder, Details& details) {
    py::Value head;
    for (const std::string& folder : builder.listing.folders)
        if (head.isNone() && numbersOfFolder(folder))
            head = peekAt(builder.listing.folder / rankFileIn(folder));
    if (head.find("checkpoint_version") && py::scalarOf(head["checkpoint_version"]) < 2)
        refuse("its checkpoint_version is below 2, which orders the rows of attention otherwise");
    readCommonState(builder, head, details);
    TrainingState& state = builder.layout.state;
    std::erase_if(state.other.node()->items, [](const auto& item) {
        return item.first.isString() &&
               (item.first.string() == "model" || matchNumbers(item.first.string(), "model{}"));
    });
    const Degrees& degrees = details.degrees = degreesOf(builder.listing, state.other["args"]);
    setTopology(builder.layout, degrees, 1);
    builder.checkPlausible(Index{degrees.pp} * std::max(degrees.tp, degrees.expertTp * degrees.ep) / 4);
    std::vector<RankFile> files;
    std::vector<FileId> ids;
    for (const Rank& rank : savingRanksOf(degrees)) {
        const std::string folder = folderOf(rank, degrees);
        ids.push_back(
            builder.expect(rankFileIn(folder), builder.layout.topology.rankOf({.pp = rank.pp}) + rank.inStage));
        files.push_back({rank, folder, ids.back()});
    }
    // With context parallelism, further ranks can save what these already hold.
    for (const std::string& folder : builder.listing.folders)
        if (numbersOfFolder(folder) && !builder.isExpected(rankFileIn(folder)) &&
            stepOf(state.other["args"]["context_parallel_size"]).value_or(1) == 1)
            builder.addStray(rankFileIn(folder), "the run has no such rank");
    builder.loadTorch(ids, [&](std::size_t index, const py::Value& root) {
        if (!root["model"].isMapping() && !root["model0"].isMapping())
            refuse("it holds no model");
        files[index].root = root;
    });
    rejectOtherIterations(builder, files);
    Spellings spellings;
    for (RankFile& each : files) {
        const auto sibling = std::ranges::find_if(files, [&](const RankFile& other) {
            return each.root.isNone() ? other.rank.pp == each.rank.pp && !other.root.isNone() : &other == &each;
        });
        if (sibling != files.end())
            each.chunks = chunksIn(sibling->root, spellings);
    }
    details.impl = spellings.impl(details.impl);
    renumber(files, degrees);
    return files;
}

} // namespace shardscope::megatron
