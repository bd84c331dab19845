#include "engine/formats/deepspeed/writer/target_run.h"

namespace shardscope::deepspeed {
namespace {

class ModelWriter {
public:
    ModelWriter(const TargetRun& run, Coordinates at, const RankGroups& groups)
        : m_run(run), m_builder(run.builder), m_at(at), m_groups(groups), m_locals(run.localsOf(at)),
          m_model(run.modelRank(at)) {}

    void run() {
        const bool hasLayerFiles = m_run.pipeline && m_run.expertLayers.empty();
        m_file = m_run.addFile(m_run.isStage3() ? rankModelFileName(0, m_model) : modelFileName(m_model), m_at);
        const py::Value module = hasLayerFiles ? py::Value() : moduleDict();
        py::Items root = layoutItems(module);
        if (m_run.saved.lacksFrozen)
            root.emplace_back(std::string(excludesFrozenKey), true);
        if (!m_run.expertLayers.empty())
            root.emplace_back("num_experts", writeExperts());
        const py::Value complete = m_run.modelRoot(m_at, std::move(root));
        const std::vector<Record> slots = m_builder.target.layout.files[m_file].records;
        m_builder.appendArchive(m_file, m_run.autoEp ? m_run.withAutoEpKeys(complete, 0) : complete);
        if (m_run.isStage3())
            addOtherRanks(complete, slots);
        else if (m_run.autoEp)
            writeAutoEpExperts();
        if (hasLayerFiles)
            writeLayers();
    }

private:
    /// What every data-parallel rank has in its own ZeRO-3 model file.
    struct PerRank {
        const Local* local;
        Address address;
    };

    TensorKind kindOf(const Local& local) const { return m_run.kindOf(*local.tensor); }

    py::Value weightOf(const Local& local) {
        const DType dtype = local.tensor->weightType();
        if (!m_run.isStage3())
            return m_run.addTensor(m_file, local, role::weight, dtype);
        if (kindOf(local) != TensorKind::Buffer)
            return py::makeTensor(
                m_placeholders.try_emplace(dtype, std::make_shared<py::Storage>(py::Storage{.dtype = dtype}))
                    .first->second,
                dtype, {0});
        const TargetBuilder::Slot slot = m_builder.addSlot(m_file, dtype, local.count());
        m_buffers.push_back({&local, slot.address});
        return slot.view(local.shape);
    }

    py::Value moduleDict() {
        py::Items items;
        for (const Local& local : m_locals) {
            if (expertNameOf(local.name))
                continue;
            const py::Value weight = weightOf(local);
            items.emplace_back(local.name, weight);
            for (const std::string& alias : local.aliases)
                items.emplace_back(alias, weight);
            // A loader that finds fragments wants one for each of its frozen parameters.
            if (kindOf(local) == TensorKind::Frozen && !m_run.saved.lacksFrozen)
                m_frozen.emplace_back(&local, weight);
        }
        const py::Items& extras = m_run.source.state.moduleExtras;
        items.insert(items.end(), extras.begin(), extras.end());
        const py::Value module = py::makeOrderedDict(std::move(items));
        module.node()->call->state = m_run.saved.moduleAttributes;
        return module;
    }

    py::Value parameterShapes() const {
        if (m_run.groups.empty() || m_run.isNameless)
            return {};
        py::List groups;
        for (const FlatGroup& flat : m_groups.flat) {
            py::Items shapes;
            for (const Local& member : flat.shares.front())
                shapes.emplace_back(member.name, py::makeSize(member.shape));
            groups.push_back(py::makeOrderedDict(std::move(shapes)));
        }
        return py::makeList(std::move(groups));
    }

    py::Items layoutItems(const py::Value& module) {
        const Topology& topology = m_run.topology;
        py::List buffers;
        py::Items ties;
        for (const Local& local : m_locals) {
            if (kindOf(local) == TensorKind::Buffer && (local.tensor->kind == TensorKind::Buffer || m_run.hasShards))
                buffers.emplace_back(local.name);
            else
                for (const std::string& alias : local.aliases)
                    ties.emplace_back(alias, local.name);
        }
        py::Items frozenShapes;
        py::Items fragments;
        for (auto [local, weight] : m_frozen) {
            if (m_run.isStage3()) {
                const Index share = ceilDiv(local->count(), topology.dp);
                const TargetBuilder::Slot slot =
                    m_builder.addSlot(m_file, local->tensor->weightType(), share, Record::Slack::Padding);
                m_fragments.push_back({local, slot.address});
                weight = slot.view({share});
            }
            frozenShapes.emplace_back(local->name, py::makeSize(local->shape));
            fragments.emplace_back(local->name, weight);
        }
        // The model may have frozen parameters that the source calls buffers, so no list is better than an empty one.
        // A list would have to name frozen AutoEP experts too, and every rank would then load the same ones.
        const bool hasFrozenExperts = std::ranges::any_of(m_run.source.tensors, [&](const Tensor& tensor) {
            return m_run.holdsStackedExperts(tensor) && m_run.kindOf(tensor) != TensorKind::Trainable;
        });
        const bool listsFrozen = topology.zeroStage >= 2 && !m_run.universal && !fragments.empty() && !hasFrozenExperts;
        const bool isWrapped = !m_run.hasShards && !m_run.universal && !m_run.groups.empty();
        return {{"module", module},
                {"buffer_names", py::makeList(std::move(buffers))},
                {"optimizer", isWrapped ? wrappedOptimizer(m_run, m_file, m_groups) : py::Value()},
                {"param_shapes", parameterShapes()},
                {"frozen_param_shapes", listsFrozen ? py::makeOrderedDict(std::move(frozenShapes)) : py::Value()},
                {"shared_params", py::makeDict(std::move(ties))},
                {"frozen_param_fragments", listsFrozen ? py::makeOrderedDict(std::move(fragments)) : py::Value()}};
    }

    /// The ranks' files are alike, except that under AutoEP each says which experts it has.
    void addOtherRanks(const py::Value& root, const std::vector<Record>& slots) const {
        const int ranks = m_run.topology.dp;
        std::vector<FileId> files{m_file};
        for (int dp = 1; dp < ranks; ++dp) {
            const Coordinates at{dp, m_at.tp, m_at.pp};
            const std::string name = rankModelFileName(dp, m_model);
            if (!m_run.autoEp) {
                files.push_back(m_builder.addTwin(m_file, m_run.tag + "/" + name, m_run.topology.rankOf(at)));
                continue;
            }
            files.push_back(m_run.addFile(name, at));
            m_builder.target.layout.files[files.back()].records = slots;
            m_builder.appendArchive(files.back(), m_run.withAutoEpKeys(root, dp));
        }
        for (const auto& [local, address] : m_buffers)
            for (int dp = 0; dp < ranks; ++dp)
                m_run.place(*local, role::weight, local->tensor->weightType(),
                            Placement::single(local->count(), {files[dp], address.record}), dp, ranks);
        for (const auto& [local, address] : m_fragments) {
            auto shards = std::make_shared<Shards>();
            for (const FileId file : files)
                shards->push_back({file, address.record});
            m_run.place(*local, role::weight, local->tensor->weightType(),
                        Placement::splitEvenly(local->count(), std::move(shards), 0));
        }
    }

    /// `key` turns the name of a tensor into its key in the file.
    void writeStateDict(const std::string& name, const std::vector<const Local*>& locals,
                        const std::function<std::string(const std::string&)>& key, py::Items items = {},
                        std::size_t copy = 0, std::size_t copies = 1) const {
        const FileId file = m_run.addFile(name, m_at);
        for (const Local* local : locals) {
            const py::Value weight =
                m_run.addTensor(file, *local, role::weight, local->tensor->weightType(), copy, copies);
            items.emplace_back(key(local->name), weight);
            for (const std::string& alias : local->aliases)
                items.emplace_back(key(alias), weight);
        }
        m_builder.appendArchive(file, py::makeOrderedDict(std::move(items)));
    }

    /// Returns the number of experts in each layer.
    py::Value writeExperts() const {
        std::vector<std::string> layers;
        std::map<std::pair<int, int>, std::vector<const Local*>> experts;
        for (const Local& local : m_locals) {
            if (const std::optional<ExpertName> name = expertNameOf(local.name)) {
                if (std::ranges::find(layers, name->layer) == layers.end())
                    layers.push_back(name->layer);
                experts[{static_cast<int>(std::ranges::find(layers, name->layer) - layers.begin()), name->number}]
                    .push_back(&local);
            }
        }
        for (const auto& [at, locals] : experts)
            writeStateDict(expertFileName(at.first, at.second, m_model), locals, std::identity());
        py::List counts;
        for (const std::string& layer : layers)
            counts.emplace_back(m_run.expertLayers.at(layer).experts);
        return py::makeList(std::move(counts));
    }

    void writeAutoEpExperts() const {
        const std::vector<AutoEp::Block>& blocks = m_run.autoEp->blocks();
        std::vector<std::vector<const Tensor*>> stacked(blocks.size());
        for (const Tensor& tensor : m_run.source.tensors)
            if (m_run.holdsStackedExperts(tensor))
                stacked[m_run.autoEp->memberOf(tensor.name)->block].push_back(&tensor);
        for (int layer = 0; layer < std::ssize(blocks); ++layer) {
            for (int expert = 0; expert < blocks[layer].experts; ++expert) {
                std::vector<Local> matrices = m_run.expertsOf(stacked[layer], expert, blocks[layer].experts);
                std::vector<const Local*> locals;
                for (Local& matrix : matrices) {
                    matrix.shape.erase(matrix.shape.begin());
                    locals.push_back(&matrix);
                }
                writeStateDict(expertFileName(layer, expert, m_model), locals,
                               [&](const std::string& name) { return fmt::format("{}.{}", name, expert); });
            }
        }
    }

    void writeLayers() const {
        std::map<int, std::vector<const Local*>> layers;
        std::map<int, std::pair<std::size_t, std::size_t>> copies;
        for (const Local& local : m_locals) {
            const LayerName name = *layerNameOf(local.name);
            const std::set<int> files = name.number ? std::set{*name.number} : m_run.tiedLayers.at(name.tie).files;
            for (const int layer : files) {
                layers[layer].push_back(&local);
                copies[layer] = {std::distance(files.begin(), files.find(layer)), files.size()};
            }
        }
        std::map<int, py::Items> extras;
        for (const auto& [name, value] : m_run.source.state.moduleExtras)
            if (const std::optional<LayerName> parsed = layerNameOf(name.string()); parsed && parsed->number)
                extras[*parsed->number].emplace_back(parsed->key, value);
        const bool hasModelAxis =
            m_run.saved.layerFilesHaveModelAxis &&
            (m_run.saved.pipeline || m_run.source.state.other.find("args") || !m_run.tiedLayers.empty());
        const auto keyOf = [](const std::string& name) { return layerNameOf(name)->key; };
        for (const auto& [layer, stage] : m_run.stageOfLayer)
            if (stage == m_at.pp)
                writeStateDict(
                    layerFileName(layer, hasModelAxis || m_run.topology.tp > 1 ? std::optional(m_at.tp) : std::nullopt),
                    layers[layer], keyOf, extras[layer], copies[layer].first,
                    std::max<std::size_t>(copies[layer].second, 1));
    }

    const TargetRun& m_run;
    TargetBuilder& m_builder;
    Coordinates m_at;
    const RankGroups& m_groups;
    std::vector<Local> m_locals;
    int m_model;
    FileId m_file = 0;
    std::map<DType, std::shared_ptr<py::Storage>> m_placeholders;
    std::vector<std::pair<const Local*, py::Value>> m_frozen;
    std::vector<PerRank> m_buffers;
    std::vector<PerRank> m_fragments;
};

} // namespace

void writeModel(const TargetRun& run, Coordinates at, const RankGroups& groups) {
    ModelWriter(run, at, groups).run();
}

} // namespace shardscope::deepspeed
