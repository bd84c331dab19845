// This reads ranks' files of DTensors and ShardedTensors. Each describes its own shards, so no rule is needed.

#include "engine/formats/common/file_names.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/consolidated/ungathered.h"
#include "engine/formats/ranks/flat_units.h"
#include "engine/formats/ranks/ranks.h"
#include "engine/formats/ranks/saved_optimizer.h"
#include "engine/formats/ranks/target_mesh.h"
#include "engine/models/model.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <algorithm>
#include <deque>
#include <unordered_set>

namespace shardscope::ranks {
namespace {

/// Accounts for the records that belong to sharded values and hold none of their elements.
void markBookkeeping(LayoutBuilder& builder, FileId file, const py::Value& value,
                     std::unordered_set<const py::Node*>& meshes) {
    if (value.isMapping()) {
        for (const auto& [key, child] : value.items())
            markBookkeeping(builder, file, child, meshes);
    } else if (isSharded(value) && pickledStateOf(value).isSequence()) {
        for (const py::Value& attributes : pickledStateOf(value).elements()) {
            if (const py::Value& mesh = attributes["_spec"]["mesh"]; mesh.node() && meshes.insert(mesh.node()).second)
                builder.markDuplicates(file, mesh);
            if (const py::Value& local = attributes["_local_tensor"];
                local.isTensor() && elementsOf(local.tensor().shape) == 0)
                builder.markPadded(builder.addressOf(file, local.tensor()));
        }
    }
}

class ShardedReader {
public:
    ShardedReader(LayoutBuilder& builder, Details& details)
        : m_builder(builder), m_layout(builder.layout), m_details(details), m_isVerl(m_layout.format == verlFormat) {}

    void run(const py::Value& firstRoot) {
        m_ranks = countRanks(firstRoot);
        m_files = expectSeries(m_builder, m_details.series.model, m_ranks);
        m_details.rests.resize(m_ranks);
        forEachRank(m_builder, m_files, [&](int rank, const py::Value& root) { readModelFile(rank, root); });
        standInForLostFiles();
        addTensors();
        describeJob();
        readOptimizer();
        readExtraStates();
        classifyTensors();
        readStep();
        if (m_layout.whole())
            consolidated::reportUngathered(m_builder);
    }

private:
    /// Where the names do not have the number of ranks, a mesh shows that the last files are missing.
    int countRanks(const py::Value& root) const try {
        const FileSeries& series = m_details.series.model;
        Index ranks = series.size();
        std::string key;
        for (const auto& [name, value] : series.worldSize ? NamedValues() : flattenStateDict(stateDictIn(root, key))) {
            const Sharding sharding = isSharded(value) ? rankValueOf(value).sharding : Sharding();
            Index shards = 1;
            for (std::size_t dimension = 0; dimension < sharding.cuts.size(); ++dimension)
                shards *= sharding.cuts[dimension].axis < 0 ? 1 : sharding.mesh.shape[dimension];
            // Under HSDP, the files of one replica are enough.
            if (!sharding.mesh.coordinate.empty() && shards > ranks)
                ranks = elementsOf(sharding.mesh.shape);
        }
        return static_cast<int>(ranks);
    } catch (const Error&) {
        return m_details.series.model.size();
    }

    /// verl loads by the name of the file, and would not notice the shards of another rank in it.
    void checkRank(int rank, const Mesh& mesh) const {
        if (!m_isVerl || mesh.coordinate.empty())
            return;
        if (elementsOf(mesh.shape) > m_ranks)
            refuse("it was saved by {}", counted(elementsOf(mesh.shape), "rank"));
        if (mesh.shape == Shape{m_ranks} && mesh.rank() != rank)
            refuse("it is the shard of rank {}", mesh.rank());
    }

    void addValue(int rank, const std::string& name, const py::Value& saved) try {
        const RankValue value = rankValueOf(saved);
        checkRank(rank, value.sharding.mesh);
        const auto [found, isNew] = m_indices.try_emplace(name, m_holdings.size());
        if (isNew)
            m_holdings.emplace_back(name, Holdings(value.shape, value.dtype, value.sharding));
        m_holdings[found->second].second.add(m_builder, m_files[rank], value);
        if (value.sharding.mesh.coordinate.size() > m_details.widest.mesh.shape.size()) {
            m_details.widest = value.sharding;
            m_details.sample = saved;
        }
    } catch (const Error& error) {
        refuse("{}: {}", name, error.what());
    }

    void readModelFile(int rank, const py::Value& root) {
        const bool isFirst = m_details.stateDict.isNone();
        std::string key;
        const py::Value stateDict = stateDictIn(root, key);
        if (isFirst) {
            m_details.stateDict = stateDict;
            m_details.modelKey = key;
        }
        NamedValues others;
        for (const auto& [name, value] : flattenStateDict(stateDict))
            value.isTensor() || isSharded(value) ? addValue(rank, name, value) : void(others.emplace_back(name, value));
        if (isFirst)
            addWeights(m_builder, m_builder.tensors, m_files[rank], others);
        std::unordered_set<const py::Node*> meshes;
        markBookkeeping(m_builder, m_files[rank], root, meshes);
        if (!key.empty())
            readRest(rank, root.without({key}), isFirst);
    }

    /// Other sharded values, such as an average of the weights, stay unread. The ledger then names them.
    void readRest(int rank, py::Value rest, bool isFirst) {
        for (const auto& [key, value] : py::Items(rest.items())) {
            if (!key.isString())
                continue;
            if (isFirst && isOptimizerStateDict(value) && m_details.optimizerKey.empty() &&
                !m_details.series.optimizer.exists())
                m_details.optimizerKey = key.string();
            if (key.string() == m_details.optimizerKey && !key.string().empty())
                m_optimizer.add(m_builder, m_files[rank], value);
            if (isOptimizerStateDict(value) || holdsSharded(value))
                rest = rest.without({key.string()});
        }
        if (holdsSharded(rest))
            refuse("it has sharded values under a key that is no string");
        m_details.rests[rank] = rest;
        if (!isFirst)
            return;
        m_layout.state.other = rest;
        for (const std::string_view key : {"lr_scheduler", "scheduler", "scheduler_state_dict"}) {
            if (rest[key].isMapping() && m_layout.state.scheduler.isNone()) {
                m_layout.state.scheduler = rest[key];
                m_layout.state.other = rest.without({key});
            }
        }
    }

    /// The first rank's description says what an unreadable file would hold, so that findings can name the tensors.
    void standInForLostFiles() {
        if (m_details.stateDict.isNone() || m_layout.whole())
            return;
        Index piecesLeft = 1'000'000;
        for (const auto& [name, value] : flattenStateDict(m_details.stateDict)) {
            const auto index = m_indices.find(name);
            for (int rank = 0; rank < m_ranks && index != m_indices.end() && isSharded(value); ++rank) {
                Holdings& holdings = m_holdings[index->second].second;
                if (!m_builder.isIntact(m_files[rank]) && --piecesLeft > 0 &&
                    rankValueOf(value).shape == holdings.shape)
                    for (const Slice& slice : slicesOfOtherRank(value, rank, m_ranks))
                        holdings.addLost(m_files[rank], slice);
            }
        }
    }

    /// FSDP1 saves a tied weight twice. Equal values prove the tie, unless the config says that there is none.
    const std::string* embeddingTiedTo(const std::string& name, const Holdings& holdings) const {
        static const RE2 head(R"((^|\.)(lm_head|embed_out|output|head|decoder)\.weight$)");
        static const RE2 embedding(R"((^|\.)(\w*embed\w*|wte|shared)\.weight$)");
        if (!RE2::PartialMatch(name, head) ||
            (m_layout.model && m_layout.model->config["tie_word_embeddings"] == Json(false)))
            return nullptr;
        for (const auto& [other, theirs] : m_holdings)
            if (m_builder.tensors.find(other) && RE2::PartialMatch(other, embedding) &&
                holdings.isCopyOf(theirs, m_layout))
                return &other;
        return nullptr;
    }

    void addTensors() {
        std::map<std::vector<Index>, std::string> byPlaces;
        for (const auto& [name, holdings] : m_holdings) {
            const auto [same, isNew] = byPlaces.try_emplace(holdings.places(), name);
            if (const std::string* first =
                    isNew || same->first.empty() ? embeddingTiedTo(name, holdings) : &same->second) {
                m_builder.tensors.addAlias(name, *m_builder.tensors.find(*first));
                continue;
            }
            holdings.attach(m_builder, m_builder.tensors.obtain(name, holdings.shape), role::weight);
            m_details.shardings.emplace(name, holdings.sharding);
            if (m_details.sample.isNone() ? mayBeParameter(name, holdings.dtype) : !holdings.sharding.isPlain())
                m_parameters.push_back(name);
        }
        m_holdings.clear();
    }

    /// Where nothing is sharded, a parameter looks like a buffer.
    static bool mayBeParameter(const std::string& name, DType dtype) {
        static const RE2 buffer(R"((^|\.)(running_mean|running_var|inv_freq|e_score_correction_bias)$)");
        return isFloating(dtype) && !RE2::PartialMatch(name, buffer);
    }

    std::optional<Index> readConfig() {
        std::optional<Index> version;
        if (!m_isVerl || !m_builder.listing.has(verlConfigFile))
            return version;
        const FileId file = m_builder.expect(std::string(verlConfigFile));
        m_layout.files[file].onlyForResuming = true;
        m_builder.parse(file, [&](const ByteSource& source) {
            version = fromJson<std::optional<Index>>(source.location().readJson()["FSDP_version"]);
        });
        return version;
    }

    void describeJob() {
        const std::vector<std::string> wrapped = wrappedModulesOf(m_details.stateDict);
        const Sharding& widest = m_details.widest;
        const std::optional<Index> configured = readConfig();
        const bool isFirstVersion = configured == 1 || !wrapped.empty() || widest.kind == Sharding::Kind::ShardedTensor;
        m_details.fsdpVersion = isFirstVersion ? 1 : widest.isPlain() ? 0 : 2;
        if (isFirstVersion)
            m_details.units = wrapped.empty() ? unitsOfAdapter(m_parameters) : unitsOf(wrapped, m_parameters);

        const Index tp = hasTensorDimension(widest.mesh) ? widest.mesh.shape.back() : 1;
        m_layout.topology.tp = m_ranks % tp == 0 ? static_cast<int>(tp) : 1;
        m_layout.topology.dp = m_ranks / m_layout.topology.tp;
        m_layout.producer = m_isVerl ? "verl" : "";
        m_layout.flavour = isFirstVersion ? "FSDP1, " : configured == 2 ? "FSDP2, " : "";
        if (widest.kind != Sharding::Kind::DTensor)
            m_layout.flavour += widest.isPlain() ? "full tensors" : "ShardedTensors";
        else
            m_layout.flavour += "DTensors on a mesh of " + describeMesh(widest.mesh);
    }

    std::vector<FileId> expectForResuming(const FileSeries& series) {
        const std::vector<FileId> files = expectSeries(m_builder, series, m_ranks);
        for (const FileId file : files)
            m_layout.files[file].onlyForResuming = true;
        return files;
    }

    void readOptimizer() {
        const std::vector<FileId> files = expectForResuming(m_details.series.optimizer);
        forEachRank(m_builder, files, [&](int rank, const py::Value& root) {
            m_optimizer.add(m_builder, files[rank], root);
            std::unordered_set<const py::Node*> meshes;
            markBookkeeping(m_builder, files[rank], root, meshes);
        });
        // State with a gap would keep the weights from being exported.
        if (m_layout.whole() && (!m_optimizer.groups.isNone() || !m_optimizer.whyUnusable.empty()))
            placeOptimizer(m_builder, m_details, m_optimizer, m_parameters);
    }

    void readExtraStates() {
        py::Value& scheduler = m_layout.state.scheduler;
        forEachRank(m_builder, expectForResuming(m_details.series.extra), [&](int, const py::Value& root) {
            if (scheduler.isNone())
                scheduler = root["lr_scheduler"];
            const std::optional<Index> step = stepOf(root["lr_scheduler"]["last_epoch"]);
            if (const std::optional<Index> first = stepOf(scheduler["last_epoch"]); step != first)
                refuse("its scheduler is at step {}, and an earlier rank's at step {}, so they are of different saves",
                       step.value_or(0), first.value_or(0));
            m_details.extraStates.push_back(root);
        });
        if (m_isVerl && !m_details.series.extra.exists() && !m_layout.model && !m_builder.listing.has(verlConfigFile))
            m_builder.report({.severity = Severity::Warning,
                              .code = "model_files_missing",
                              .message = "the extra_state files and the model's config, which verl writes last, are "
                                         "not there, so the save may not have finished"});
    }

    void classifyTensors() {
        const bool hasNames = std::ranges::count(m_builder.tensors.all(), TensorKind::Trainable, &Tensor::kind) > 0;
        const auto isOfAdapter = [](const std::string& name) {
            return name.find(".lora_") != name.npos || name.find(".modules_to_save.") != name.npos;
        };
        const bool hasAdapter = std::ranges::any_of(m_parameters, isOfAdapter);
        const std::unordered_set<std::string> parameters(m_parameters.begin(), m_parameters.end());
        for (Tensor& tensor : m_builder.tensors.all()) {
            if (tensor.kind != TensorKind::Unknown)
                continue;
            if (!parameters.contains(tensor.name))
                tensor.kind = TensorKind::Buffer;
            else if (hasNames || hasAdapter)
                tensor.kind = !hasNames && isOfAdapter(tensor.name) ? TensorKind::Trainable : TensorKind::Frozen;
        }
    }

    /// verl takes the step from the name of the folder. Its optimizer can take several steps in each of them.
    void readStep() {
        std::optional<Index>& step = m_layout.state.step = trainingStepOf(m_layout.state.other);
        const Location folder = m_layout.folder.resolved();
        for (const std::string& name : {folder.name(), folder.parent().name()})
            if (const auto numbers = matchNumbers(name, "global_step_{}"); numbers && !step)
                step = numbers->front();
        if (!step && m_isVerl)
            step = stepOf(m_layout.state.scheduler["last_epoch"]);
    }

    LayoutBuilder& m_builder;
    Layout& m_layout;
    Details& m_details;
    bool m_isVerl;
    int m_ranks = 0;
    std::vector<FileId> m_files;
    /// The tensors are in the order in which they were met.
    std::deque<std::pair<std::string, Holdings>> m_holdings;
    std::unordered_map<std::string, std::size_t> m_indices;
    std::vector<std::string> m_parameters;
    SavedOptimizer m_optimizer;
};

} // namespace

void readSharded(LayoutBuilder& builder, Details& details, const py::Value& firstRoot) {
    ShardedReader(builder, details).run(firstRoot);
}

} // namespace shardscope::ranks
