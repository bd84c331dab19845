// This writes torch_dist. The optimizer's state is saved by name, so that it loads at any degrees.

#include "engine/formats/dcp/metadata.h"
#include "engine/formats/megatron/megatron.h"
#include "engine/formats/megatron/target_run.h"
#include "engine/support/text.h"

#include <fmt/format.h>

namespace shardscope::megatron {
namespace {

/// Where a tensor lies in an entry that stacks layers or experts.
struct StackedKey {
    std::string key;
    Shape numbers;
    Shape counts;
};

struct DistEntry {
    /// Loaders with other layers look for the same chunks under further keys.
    std::vector<std::string> keys;
    DType dtype = DType::F32;
    Shape shape;
    Index missing = 0;
    std::vector<dcp::StoredChunk> chunks;
};

class DistWriter {
public:
    explicit DistWriter(TargetBuilder& builder)
        : m_builder(builder), m_run(builder), m_speller(m_run.tensors),
          m_cutter(m_run.tensors, m_run.degrees, m_run.impl.value_or(LayerImpl()), builder.source.rules) {}

    void run() {
        countStacks();
        for (const Tensor* tensor : m_run.tensors)
            addTensor(*tensor);
        for (const DistEntry& entry : m_entries) {
            if (entry.missing != 0)
                refuse("Megatron stacks {} for all layers or experts, and some lack it", entry.keys.front());
            for (const std::string& key : entry.keys)
                m_listed.push_back({{key}, entry.dtype, entry.shape, entry.chunks});
        }
        addExtraStates();
        for (const auto& [key, state] : m_run.keepsRankStates ? m_run.saved.rankStates : py::Items())
            addObject(key.string(), stored(state));
        m_builder.appendBytes(m_run.addFile(std::string(dcp::metadataFile)),
                              dcp::metadataOf(m_builder.target.layout, m_listed));
        addCommonState();
        m_run.finish();
    }

private:
    void countStacks() {
        std::map<std::string, Index> layersOfKey;
        for (const Tensor* tensor : m_run.tensors) {
            const NumberedName name = NumberedName::of(tensor->name);
            m_layers[name.stack] = std::max(m_layers[name.stack], name.layer.value_or(0) + 1);
            m_experts = std::max(m_experts, name.expert.value_or(0) + 1);
            if (name.stack == decoderLayers && name.expert.value_or(0) == 0)
                ++layersOfKey[name.experts + name.rest];
        }
        const py::Value& frequency = m_run.args["moe_layer_freq"];
        const bool areAlike = !frequency.isSequence() && py::scalarOf(frequency).value_or(1) == 1 &&
                              std::ranges::all_of(layersOfKey, [&](const auto& each) {
                                  return each.second == m_layers[std::string(decoderLayers)];
                              });
        m_stacked = m_run.saved.stackedLayers.value_or(areAlike ? std::set{std::string(decoderLayers)}
                                                                : std::set<std::string>());
    }

    StackedKey stackedKeyOf(const std::string& text) const {
        const NumberedName name = NumberedName::of(text);
        StackedKey stacked{name.stack};
        if (name.layer && m_stacked.contains(name.stack)) {
            stacked.numbers.push_back(*name.layer);
            stacked.counts.push_back(m_layers.at(name.stack));
        } else if (name.layer) {
            stacked.key += fmt::format("{}.", *name.layer);
        }
        if (name.expert) {
            stacked.key += name.experts + "experts.";
            stacked.numbers.push_back(*name.expert);
            stacked.counts.push_back(m_experts);
        }
        stacked.key += name.rest;
        return stacked;
    }

    /// The ranks that hold the same slice take turns to save, as Megatron's own do.
    FileId fileFor(const NumberedName& name, int slice) {
        const Topology& topology = m_builder.target.layout.topology;
        const Degrees& degrees = m_run.degrees;
        const auto chunk =
            name.stack == decoderLayers
                ? std::ranges::partition_point(m_run.chunks,
                                               [&](const ModelChunk& each) { return each.layers.end <= *name.layer; })
            : name.rest.starts_with("embedding.") ? m_run.chunks.begin()
                                                  : m_run.chunks.end() - 1;
        const Index holders = name.expert ? Index{degrees.expertTp} * degrees.ep : degrees.tp;
        const Index first = slice + (name.expert ? *name.expert * degrees.ep / m_experts * degrees.expertTp : 0);
        const Index copy = name.layer.value_or(0) % (Index{topology.dp} * topology.tp / holders);
        return fileOf(topology.rankOf({.pp = static_cast<int>((chunk - m_run.chunks.begin()) % degrees.pp)}) +
                      static_cast<int>(copy * holders + first));
    }

    FileId fileOf(int rank) {
        const auto [file, isNew] = m_files.try_emplace(rank);
        return isNew ? file->second = m_run.addFile(fmt::format("__{}_0.distcp", rank), rank) : file->second;
    }

    dcp::StoredChunk append(FileId file, Box box, const py::Value& value) const {
        return {std::make_shared<const Box>(std::move(box)), file, m_builder.appendArchive(file, value)};
    }

    /// A chunk is a box of the padded tensor, so each half of a gated layer is one of its own.
    struct Cut {
        int rank;
        Box box;
        SlicePtr slice;
    };

    std::vector<Cut> cutsOf(const Tensor& tensor) const {
        const Split split = m_cutter.splitOf(tensor);
        if (split.kind != SplitKind::Axis)
            return {{0, fullBox(tensor.shape), fullSlice(tensor.shape)}};
        std::vector<Cut> cuts;
        const std::vector<SlicePtr> slices = m_cutter.slicesOf(tensor, split, m_run.vocabularyRows);
        for (int rank = 0; rank < std::ssize(slices); ++rank) {
            if (isVocabulary(tensor.name)) {
                cuts.push_back({rank, fullBox(slices[rank]->shape), slices[rank]});
                cuts.back().box.offset.front() = rank * slices[rank]->shape.front();
                continue;
            }
            for (const Block& block : slices[rank]->blocks)
                cuts.push_back({rank, block.box, boxSlice(block.box)});
        }
        return cuts;
    }

    void addTensor(const Tensor& tensor) {
        const NumberedName name = NumberedName::of(tensor.name);
        if (name.expert && m_experts % m_run.degrees.ep != 0)
            refuse("--ep {} does not divide the {}", m_run.degrees.ep, counted(m_experts, "expert"));
        const std::vector<Cut> cuts = cutsOf(tensor);
        std::vector<std::pair<std::string, DType>> roles = m_run.statesOf(tensor);
        if (tensor.bestWeights())
            roles.emplace(roles.begin(), role::weight, tensor.weightType());
        const StackedKey stacked = stackedKeyOf(tensor.name);
        for (const auto& [role, dtype] : roles) {
            DistEntry& entry = entryFor(tensor, stacked, role, dtype);
            for (const Cut& cut : cuts) {
                const FileId file = fileFor(name, cut.rank);
                const Index count = elementsOf(cut.box.size);
                const TargetBuilder::Slot slot = m_builder.addSlot(file, dtype, count, Record::Slack::Padding);
                m_builder.addPart(tensor, role, dtype, 0, {cut.slice, Placement::single(count, slot.address)});
                Box box = cut.box;
                box.offset.insert(box.offset.begin(), stacked.numbers.begin(), stacked.numbers.end());
                box.size.insert(box.size.begin(), stacked.numbers.size(), 1);
                entry.chunks.push_back(append(file, box, slot.view(box.size)));
            }
        }
        if (tensor.name.ends_with(".weight"))
            m_modules.insert(plainNameOf(tensor.name.substr(0, tensor.name.rfind('.') + 1)));
        else if (tensor.name.ends_with(".layer_norm_weight"))
            m_modules.insert(plainNameOf(tensor.name.substr(0, tensor.name.rfind('_') + 1)));
    }

    DistEntry& entryFor(const Tensor& tensor, const StackedKey& stacked, const std::string& role, DType dtype) {
        const char* const master = m_run.saved.hasDistributedOptimizer ? "param" : "fp32_param";
        const std::string prefix =
            role == role::weight ? "" : fmt::format("optimizer.state.{}.", role == role::master ? master : role);
        Shape shape = tensor.shape;
        if (isVocabulary(tensor.name))
            shape.front() = m_run.vocabularyRows;
        shape.insert(shape.begin(), stacked.counts.begin(), stacked.counts.end());
        const auto [index, isNew] = m_indices.try_emplace(prefix + stacked.key, m_entries.size());
        if (isNew) {
            DistEntry& entry = m_entries.emplace_back(DistEntry{{}, dtype, shape, elementsOf(stacked.counts)});
            std::vector names{m_speller.nameIn({}, tensor.name), m_speller.localDistNameOf(tensor.name)};
            if (m_run.impl && !m_run.impl->isTransformerEngine)
                std::ranges::reverse(names);
            names.resize(names.front() == names.back() ? 1 : 2);
            for (const std::string& name : names)
                entry.keys.push_back(prefix + stackedKeyOf(name).key);
        }
        DistEntry& entry = m_entries[index->second];
        if (entry.shape != shape || entry.dtype != dtype)
            refuse("Megatron stacks {}, whose shape or type differs from the others of its kind", tensor.name);
        --entry.missing;
        return entry;
    }

    dcp::StoredChunk stored(const py::Value& value) { return append(fileOf(0), {}, value); }

    void addObject(const std::string& key, const dcp::StoredChunk& chunk) {
        m_listed.push_back({{key}, std::nullopt, {}, {chunk}});
    }

    /// A load fails if a module's `_extra_state` is absent, and which modules have one depends on the release of
    /// Transformer Engine. So every module gets one, and the empty ones share their bytes.
    void addExtraStates() {
        std::map<std::string, py::Value> states;
        for (const std::string& module : m_modules) {
            states[module + std::string(extraStateKey)];
            if (const std::size_t at = module.find("linear_proj."); at != std::string::npos)
                states[fmt::format("{}core_attention.{}", module.substr(0, at), extraStateKey)];
        }
        for (const auto& [name, value] : m_builder.source.state.moduleExtras)
            if (const auto known = states.find(name.string()); known != states.end())
                known->second = value;
        const dcp::StoredChunk empty = stored(py::makeList({{}}));
        for (const auto& [name, value] : states) {
            const StackedKey at = stackedKeyOf(name);
            addObject(at.numbers.empty() ? at.key + "/shard_0_1"
                                         : fmt::format("{}/shard_{}_{}", at.key, fmt::join(at.numbers, "."),
                                                       fmt::join(at.counts, ".")),
                      value.isNone() ? empty : stored(py::makeList({value})));
        }
    }

    py::Value optimizerState(bool ofExperts) const {
        py::List groups;
        for (const int group : m_run.groupsOf(ofExperts))
            groups.push_back(m_run.savedGroup(group, ofExperts));
        const py::Value inner = py::makeDict({{"param_groups", py::makeList(std::move(groups))}});
        return m_run.saved.hasDistributedOptimizer
                   ? m_run.wrapped(inner).with("param_state_sharding_type", "fully_reshardable")
                   : m_run.wrapped(inner.with("state", py::makeDict({{"common_step", m_run.stepTensor()}})));
    }

    /// Every release reads these from common.pt, although the recent ones no longer write it.
    void addCommonState() const {
        py::Value content = py::makeDict({{"singleton_local_shards", false}, {"chained_optim_avoid_prefix", true}});
        if (!m_stacked.contains(std::string(decoderLayers)))
            content = content.with("non_homogeneous_layers", true);
        if (m_run.saved.hasDistributedOptimizer)
            content = content.with("distrib_optim_sharding_type", "fully_reshardable");
        py::Value common = m_run.commonState().with("content_metadata", content);
        if (m_run.hasOptimizer)
            common =
                common.with("optimizer", m_run.degrees.separatesExperts()
                                             ? py::makeDict({{0, optimizerState(false)}, {1, optimizerState(true)}})
                                             : optimizerState(false));
        m_builder.appendArchive(m_run.addFile(std::string(commonFile)), common);
        m_builder.appendBytes(m_run.addFile(std::string(backendFile)),
                              toText(Json::Object{{"sharded_backend", "torch_dist"},
                                                  {"sharded_backend_version", 1},
                                                  {"common_backend", "torch"},
                                                  {"common_backend_version", 1}}));
    }

    TargetBuilder& m_builder;
    TargetRun m_run;
    Speller m_speller;
    Cutter m_cutter;
    std::map<std::string, Index> m_layers;
    Index m_experts = 0;
    std::set<std::string> m_stacked;
    std::map<int, FileId> m_files;
    std::vector<DistEntry> m_entries;
    std::unordered_map<std::string, std::size_t> m_indices;
    /// Each module's name ends with a dot.
    std::set<std::string> m_modules;
    dcp::Listed m_listed;
};

} // namespace

void writeDist(TargetBuilder& builder) {
    DistWriter(builder).run();
}

} // namespace shardscope::megatron
