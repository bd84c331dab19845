// This writes the `torch` format, whose files a run loads only with the degrees and the layers that they were cut for.

#include "engine/formats/megatron/flat_state.h"
#include "engine/formats/megatron/megatron.h"
#include "engine/formats/megatron/target_run.h"

#include <numeric>

namespace shardscope::megatron {
namespace {

class TorchWriter {
public:
    explicit TorchWriter(TargetBuilder& builder)
        : m_builder(builder), m_run(builder), m_impl(m_run.impl.value_or(LayerImpl())), m_speller(m_run.tensors),
          m_contents(m_run.tensors, m_run.degrees, m_impl, builder.source.rules, m_run.vocabularyRows) {
        for (const auto& [name, value] : builder.source.state.moduleExtras)
            m_extras.emplace(name.string(), value);
    }

    void run() {
        if (m_run.hasOptimizer && !m_run.impl)
            m_builder.target.obstacles.push_back(
                {.code = "unproven_order",
                 .message = "this format has the optimizer's state by position, and Megatron's local layers list their "
                            "parameters in another order than Transformer Engine's",
                 .advice =
                     "Give --transformer-impl, or --like with a checkpoint of the run. Or give --format megatron, "
                     "which loads with either."});
        for (const Rank& rank : savingRanksOf(m_run.degrees))
            addRank(rank);
        m_run.finish();
    }

private:
    void addRank(const Rank& rank) {
        const std::string folder = folderOf(rank, m_run.degrees);
        const int number = m_builder.target.layout.topology.rankOf({.pp = rank.pp}) + rank.inStage;
        const FileId file = m_run.addFile(fmt::format("{}/{}", folder, rankFile), number);
        py::Value root = m_run.commonState();
        m_chunks.clear();
        for (std::size_t index = rank.pp; index < m_run.chunks.size(); index += m_run.degrees.pp) {
            const ModelChunk& chunk = m_run.chunks[index];
            const std::string key =
                std::ssize(m_run.chunks) > m_run.degrees.pp ? fmt::format("model{}", m_chunks.size()) : "model";
            m_chunks.emplace_back(chunk, m_contents.heldBy(rank, chunk));
            root = root.with(key, stateDictOf(file, rank, chunk, m_chunks.back().second));
        }
        if (m_run.hasOptimizer)
            root = root.with("optimizer", chained([&](bool ofExperts) { return optimizerState(file, ofExperts); }));
        if (m_run.keepsRankStates)
            root = root.with("rng_state", py::makeDict(m_run.saved.rankStates)[folder]);
        m_builder.appendArchive(file, root);
        if (!m_run.hasOptimizer || !m_run.saved.hasDistributedOptimizer)
            return;
        const FileId ofBuffers = m_run.addFile(fmt::format("{}/{}", folder, flatStateFile), number);
        m_builder.appendArchive(ofBuffers,
                                chained([&](bool ofExperts) { return buffersOf(ofBuffers, rank, ofExperts); }));
    }

    py::Value chained(const std::function<py::Value(bool)>& stateOf) const {
        return m_run.degrees.separatesExperts() ? py::makeList({stateOf(false), stateOf(true)}) : stateOf(false);
    }

    void place(const Held& held, const std::string& role, DType dtype, Address address) {
        m_builder.addPart(*held.tensor, role, dtype, m_copies[{held.slice.get(), role}]++,
                          {held.slice, Placement::single(elementsOf(held.slice->shape), address)});
    }

    py::Value addSlice(FileId file, const Held& held, const std::string& role, DType dtype) {
        const TargetBuilder::Slot slot =
            m_builder.addSlot(file, dtype, elementsOf(held.slice->shape), Record::Slack::Padding);
        place(held, role, dtype, slot.address);
        return slot.view(held.slice->shape);
    }

    /// Megatron passes over the keys that it does not find, and would leave those tensors random. So a tensor has the
    /// key of each kind of layers, unless the run's own is known.
    py::Value stateDictOf(FileId file, const Rank& rank, const ModelChunk& chunk, const std::vector<Held>& tensors) {
        py::Items items;
        std::set<std::string> keys;
        const auto add = [&](const std::string& key, const py::Value& value) {
            if (keys.insert(key).second)
                items.emplace_back(key, value);
        };
        for (const Held& held : tensors) {
            const py::Value weights = addSlice(file, held, std::string(role::weight), held.tensor->weightType());
            for (const LayerImpl& impl : m_run.impl ? std::vector{m_impl} : std::vector{m_impl, LayerImpl::local()}) {
                const std::string name = m_speller.nameIn(impl, held.name);
                const std::string key = keyOnRank(name, impl, chunk.layers.begin, m_contents.firstExpertOf(rank));
                add(key, weights);
                if (name.ends_with(".weight") && (name.find(".linear_") != std::string::npos || name == headName))
                    add(extraKeyBeside(key),
                        held.isExpert && impl.groupsExperts ? py::Value() : m_extras[extraKeyBeside(name)]);
            }
        }
        if (chunk.isLast)
            add(extraKeyBeside(std::string(headName)), {});
        return py::makeOrderedDict(std::move(items));
    }

    static std::string extraKeyBeside(const std::string& name) {
        return name.substr(0, name.rfind('.') + 1) + std::string(extraStateKey);
    }

    py::Value optimizerState(FileId file, bool ofExperts) {
        const bool isDistributed = m_run.saved.hasDistributedOptimizer;
        py::List groups;
        py::Items states;
        py::List masters;
        for (const int group : m_run.groupsOf(ofExperts)) {
            py::List numbers;
            py::List ownMasters;
            for (const Held& held : isDistributed ? std::vector<Held>() : membersOf(group, ofExperts)) {
                py::Items state{{"step", m_run.stepTensor()}};
                for (const auto& [role, dtype] : m_run.statesOf(*held.tensor))
                    if (const py::Value values = addSlice(file, held, role, dtype); role == role::master)
                        ownMasters.push_back(values);
                    else
                        state.emplace_back(role, values);
                states.emplace_back(numbers.emplace_back(states.size()), py::makeDict(std::move(state)));
            }
            const py::Value saved = m_run.savedGroup(group, ofExperts);
            groups.push_back(isDistributed ? saved : saved.with("params", py::makeList(std::move(numbers))));
            masters.push_back(py::makeList(std::move(ownMasters)));
        }
        const py::Value inner = py::makeDict({{"param_groups", py::makeList(std::move(groups))}});
        if (isDistributed)
            return m_run.wrapped(inner);
        const py::Value state = m_run.wrapped(inner.with("state", py::makeDict(std::move(states))));
        return m_run.wrapsOptimizer() ? state.with("fp32_from_fp16_params", py::makeList(std::move(masters))) : state;
    }

    std::vector<Held> membersOf(int group, bool ofExperts) const {
        std::vector<Held> members;
        for (const auto& [chunk, held] : m_chunks)
            std::ranges::copy_if(parametersOf(held, m_run.degrees, ofExperts), std::back_inserter(members),
                                 [&](const Held& each) { return each.tensor->group == group; });
        return members;
    }

    py::Value buffersOf(FileId file, const Rank& rank, bool ofExperts) {
        const Degrees& degrees = m_run.degrees;
        if (rank.inStage >= (ofExperts ? degrees.expertTp * degrees.ep : degrees.tp))
            return {};
        py::Items buffers{{"buckets_coalesced", true}};
        for (const auto& [chunk, held] : m_chunks)
            if (const std::vector<Held> parameters = parametersOf(held, degrees, ofExperts); !parameters.empty())
                buffers.emplace_back(buffers.size() - 1, bufferOf(file, chunk, parameters));
        return py::makeDict(std::move(buffers));
    }

    py::Value bufferOf(FileId file, const ModelChunk& chunk, const std::vector<Held>& parameters) {
        const std::vector<Index> buckets =
            bucketsOf(parameters, bucketLimitOf(m_run.args, m_builder.target.layout.topology.dp, chunk));
        const std::vector<Index> offsets = offsetsIn(buckets, parameters);
        const Index size = std::reduce(buckets.begin(), buckets.end());
        const Tensor& first = *parameters.front().tensor;
        py::Items states;
        for (const auto& [role, dtype] : m_run.statesOf(first)) {
            const TargetBuilder::Slot slot = m_builder.addSlot(file, dtype, size, Record::Slack::Padding);
            for (std::size_t index = 0; index < parameters.size(); ++index)
                place(parameters[index], role, dtype, {file, slot.address.record, offsets[index]});
            states.emplace_back(role == role::master ? "param" : role, slot.view({size}));
        }
        states.emplace_back("numel_unpadded", size);
        // Recent releases look a buffer up by its type, and earlier ones by that and the type of its gradients.
        const py::Value buffer = py::makeDict(std::move(states));
        const py::Value type = py::makeGlobal("torch", nameOf(first.weightType()));
        py::Items byType{{fmt::format("param_torch:{}", nameOf(first.weightType())), buffer},
                         {py::makeTuple({type, type}), buffer}};
        if (first.weightType() != DType::F32)
            byType.emplace_back(py::makeTuple({type, py::makeGlobal("torch", "float32")}), buffer);
        return py::makeDict(std::move(byType));
    }

    TargetBuilder& m_builder;
    TargetRun m_run;
    LayerImpl m_impl;
    Speller m_speller;
    RankContents m_contents;
    std::map<std::string, py::Value> m_extras;
    /// These are the chunks of the rank that is being written.
    std::vector<std::pair<ModelChunk, std::vector<Held>>> m_chunks;
    std::map<std::pair<const Slice*, std::string>, std::size_t> m_copies;
};

} // namespace

void writeTorch(TargetBuilder& builder) {
    TorchWriter(builder).run();
}

} // namespace shardscope::megatron
