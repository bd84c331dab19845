// This writes each rank's files of DTensors or ShardedTensors, as the job would save them on that many ranks.

#include "engine/formats/common/model_files.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/ranks/ranks.h"
#include "engine/formats/ranks/shard_writer.h"
#include "engine/support/text.h"

#include <algorithm>

namespace shardscope::ranks {
namespace {

constexpr std::string_view verlModelFolder = "huggingface";

Details detailsFor(TargetBuilder& builder) {
    const auto* saved = dynamic_cast<const Details*>(builder.source.details.get());
    const bool isSharded = saved && saved->ruleSettings.isNone();
    const bool isVerl = builder.target.layout.format == verlFormat;
    if (isSharded && (!isVerl || saved->series.model.pattern == verlModelPattern))
        return *saved;
    Details details;
    details.series = {
        {std::string(verlModelPattern)}, {std::string(verlOptimizerPattern)}, {std::string(verlExtraPattern)}};
    details.fsdpVersion = 2;
    details.optimizer = optimizerFormOf(builder);
    return details;
}

/// verl saves the random state of its accelerator under the name of that.
std::string deviceOf(const Details& details) {
    const py::Value states = details.extraStates.empty() ? py::Value() : details.extraStates.front()["rng"];
    if (!states.isMapping())
        return "cuda";
    const py::Items others = states.without({"cpu", "numpy", "random"}).items();
    return others.empty() ? "cpu" : others.front().first.string();
}

class ShardedWriter {
public:
    ShardedWriter(TargetBuilder& builder, const Details& details, const Topology& topology)
        : m_builder(builder), m_source(builder.source), m_details(details), m_ranks(topology.ranks()),
          m_isVerl(builder.target.layout.format == verlFormat),
          m_job{builder,
                details,
                TargetMesh(details, topology.dp, topology.tp),
                TensorsByName(m_source),
                deviceOf(details),
                details.fsdpVersion == 0 || (details.fsdpVersion == 1 && m_ranks == 1)} {}

    void run() {
        const bool hasOptimizer = !m_details.optimizer.groups.isNone();
        if (hasOptimizer && m_details.fsdpVersion == 1 && m_details.sample.isNone() && m_ranks > 1 &&
            m_details.optimizer.kind == OptimizerForm::Kind::Shaped)
            refuse("one rank of FSDP1 with use_orig_params does not show how several would cut the optimizer's state. "
                   "Give --like with a checkpoint of the loading job");
        m_builder.expectPieces(m_ranks, {.bytes = 2800, .withEmpty = true});
        for (int rank = 0; rank < m_ranks; ++rank)
            addModelFile(rank, hasOptimizer && !m_details.optimizerKey.empty());
        for (int rank = 0; rank < m_ranks && hasOptimizer && m_details.series.optimizer.exists(); ++rank) {
            ShardWriter writer(m_job, rank, addFile(m_details.series.optimizer, rank));
            m_builder.appendArchive(writer.file, addOptimizer(writer));
        }
        const bool hasExtraStates = addExtraStates();
        if (m_isVerl)
            addVerlFiles();
        stateSettings(hasOptimizer, hasExtraStates);
    }

private:
    FileId addFile(const FileSeries& series, int rank) { return m_builder.addFile(series.nameOf(rank, m_ranks), rank); }

    /// The names of a tied weight share one value.
    py::Value addWeights(ShardWriter& writer, const Tensor& tensor) {
        py::Value& value = m_written[&tensor];
        if (const Content* weights = tensor.bestWeights(); value.isNone())
            value = writer.add(tensor, weights->role, weights->dtype, m_job.shardingOf(tensor));
        return value;
    }

    /// Gives the saved value, with the rank's own shards in place of all its tensors.
    py::Value refill(ShardWriter& writer, const py::Value& saved, const std::string& name) {
        if (saved.isTensor() || isSharded(saved)) {
            const Tensor* tensor = m_job.tensors.find(name);
            if (!tensor || !tensor->bestWeights())
                refuse("the loading job's model has {}, and the source has no such tensor", name);
            return addWeights(writer, *tensor);
        }
        if (!holdsTensor(saved) || name.ends_with("_extra_state"))
            return saved;
        if (!saved.isMapping())
            refuse("{} is a list or an object with tensors in it, and only dicts can be written again", name);
        const py::Value filled = saved.without({});
        for (auto& [key, value] : filled.node()->items) {
            const std::string own = key.isString() ? key.string() : toText(py::describe(key));
            value = refill(writer, value, name.empty() ? own : name + "." + own);
        }
        return filled;
    }

    py::Value stateDictOf(ShardWriter& writer) {
        m_written.clear();
        if (!m_details.stateDict.isNone())
            return refill(writer, m_details.stateDict, "");
        py::Items items;
        for (const Tensor& tensor : m_source.tensors) {
            if (tensor.kind == TensorKind::Nameless || !tensor.bestWeights())
                continue;
            items.emplace_back(tensor.name, addWeights(writer, tensor));
            for (const std::string& alias : tensor.aliases)
                items.emplace_back(alias, addWeights(writer, tensor));
        }
        items.insert(items.end(), m_source.state.moduleExtras.begin(), m_source.state.moduleExtras.end());
        return py::makeOrderedDict(std::move(items));
    }

    void addModelFile(int rank, bool withOptimizer) {
        ShardWriter writer(m_job, rank, addFile(m_details.series.model, rank));
        py::Value root = stateDictOf(writer);
        if (!m_details.modelKey.empty()) {
            const py::Value rest =
                m_details.rests.empty() ? py::Value() : m_details.rests[rank % m_details.rests.size()];
            root = (rest.isNone() ? m_source.state.other : rest).with(m_details.modelKey, root);
        }
        m_builder.appendArchive(writer.file,
                                withOptimizer ? root.with(m_details.optimizerKey, addOptimizer(writer)) : root);
    }

    /// A new rank goes on from an old one's random state. Returns whether there are such files.
    bool addExtraStates() {
        const py::List& saved = m_details.extraStates;
        const py::Value& scheduler = m_source.state.scheduler;
        if (saved.empty() && (!m_isVerl || (scheduler.isNone() && m_details.optimizer.groups.isNone())))
            return false;
        for (int rank = 0; rank < m_ranks; ++rank) {
            const py::Value state = saved.empty() ? py::makeDict() : saved[rank % saved.size()];
            m_builder.appendArchive(addFile({std::string(verlExtraPattern)}, rank),
                                    state.with("lr_scheduler", scheduler));
        }
        if (!saved.empty() && m_ranks > std::ssize(saved))
            m_builder.warn(fmt::format("random states were saved for {}, and the further ranks repeat them in turn",
                                       counted(std::ssize(saved), "rank")));
        return true;
    }

    void addVerlFiles() {
        const Json config = Json::Object{{"FSDP_version", m_details.fsdpVersion}, {"world_size", m_ranks}};
        m_builder.appendBytes(m_builder.addFile(std::string(verlConfigFile)), toText(config, true) + "\n");
        // verl's first releases have the model's files among the shards, where they stay.
        ModelFiles files = m_source.format == verlFormat ? ModelFiles() : modelFilesOf(m_source);
        for (const auto& [name, path] : files)
            m_builder.addCopy(fmt::format("{}/{}", verlModelFolder, name), path);
        if (m_source.format == verlFormat)
            copyFolder(std::string(verlModelFolder));
    }

    void copyFolder(const std::string& name) {
        for (const FolderEntry& entry : (m_source.folder / name).listIfReadable()) {
            const std::string inner = name + "/" + entry.name;
            if (!entry.isFolder)
                m_builder.addCopy(inner, m_source.folder / inner);
            else if (!entry.isLink)
                copyFolder(inner);
        }
    }

    void stateSettings(bool hasOptimizer, bool hasExtraStates) {
        const Mesh mesh = m_job.mesh.seenBy(0);
        const bool hasMesh = !m_job.savesPlainTensors && m_details.widest.kind != Sharding::Kind::ShardedTensor;
        m_builder.require(counted(m_ranks, "rank") + (hasMesh ? ", on a mesh of " + describeMesh(mesh) : ""));
        if (hasMesh && m_details.sample.isNone())
            m_builder.require(
                fmt::format("PyTorch 2.13 on {}. --like takes another release or device from a checkpoint "
                            "of the loading job",
                            m_job.device));
        if (!m_isVerl || m_details.fsdpVersion == 0)
            return;
        m_builder.require(
            fmt::format("strategy={} and fsdp_size={}", m_details.fsdpVersion == 1 ? "fsdp" : "fsdp2",
                        m_job.mesh.shares() == m_builder.target.layout.topology.dp ? -1 : m_job.mesh.shares()));
        if (!hasOptimizer || !hasExtraStates)
            m_builder.require(fmt::format("checkpoint.load_contents=[model{}{}]", hasOptimizer ? ",optimizer" : "",
                                          hasExtraStates ? ",extra" : ""));
    }

    TargetBuilder& m_builder;
    const Layout& m_source;
    const Details& m_details;
    int m_ranks;
    bool m_isVerl;
    TargetJob m_job;
    std::unordered_map<const Tensor*, py::Value> m_written;
};

} // namespace

void writeSharded(TargetBuilder& builder) {
    builder.requireFullTensors();
    const Details details = detailsFor(builder);
    Topology& topology = builder.target.layout.topology;
    topology.dp = builder.reshape.dp.value_or(builder.source.topology.dp);
    topology.tp = builder.reshape.tp.value_or(hasTensorDimension(details.widest.mesh) ? builder.source.topology.tp : 1);
    if (checkedMultiply(topology.dp, topology.tp) > maxRanks)
        refuse("the limit is {} ranks", formatCount(maxRanks));
    ShardedWriter(builder, details, topology).run();
}

} // namespace shardscope::ranks
