// This joins the ranks' slices of the `torch` format, and gives them the optimizer's state, which is saved by position.

#include "engine/formats/megatron/flat_state.h"
#include "engine/formats/megatron/groups.h"
#include "engine/formats/megatron/megatron.h"
#include "engine/formats/megatron/rank_files.h"
#include "engine/models/model.h"
#include "engine/support/text.h"

namespace shardscope::megatron {
namespace {

class TorchReader {
public:
    explicit TorchReader(LayoutBuilder& builder)
        : m_builder(builder), m_files(loadRankFiles(builder, *m_details)), m_degrees(m_details->degrees),
          m_args(builder.layout.state.other["args"]) {}

    void run() {
        addTensors();
        for (const RankFile& file : m_files) {
            addWeights(file);
            if (file.root.find("rng_state")) {
                m_builder.markDuplicates(file.file, file.root["rng_state"]);
                m_details->rankStates.emplace_back(file.folder, file.root["rng_state"]);
            }
        }
        const auto intact = std::ranges::find_if(m_files, [](const RankFile& file) { return !file.root.isNone(); });
        const py::List optimizers = intact == m_files.end() ? py::List() : optimizersIn(intact->root["optimizer"]);
        if (!optimizers.empty())
            readOptimizer(optimizers);
        completeReplicas();
        readGroups(m_builder, optimizers);
        m_builder.layout.details = m_details;
    }

private:
    /// The last stage has a copy of a tied embedding, which only the args or the config tell from a head of its own.
    bool isTiedHead(const std::string& name) const {
        if (name != headName)
            return false;
        const Model* model = m_builder.layout.model.get();
        return m_args.find("untie_embeddings_and_output_weights")
                   ? !m_args["untie_embeddings_and_output_weights"].truth()
               : m_args.isNone() ? model && model->spec && std::ranges::any_of(model->spec->ties, &Tie::holds)
                                 : m_degrees.pp > 1;
    }

    /// Lists each tensor with the shape of one rank's slice, in the model's order.
    std::deque<Tensor> firstSlices() const {
        std::multimap<Index, std::pair<std::string, const Shape*>> byLayer;
        for (const RankFile& file : m_files) {
            for (const NamedValues& chunk : file.chunks) {
                for (const auto& [name, value] : chunk) {
                    const Index layer = name.starts_with(decoderLayers)  ? NumberedName::of(name).layer.value_or(0)
                                        : name.starts_with("embedding.") ? -1
                                                                         : maxTensors;
                    if (value.isTensor() && !name.ends_with(extraStateKey))
                        byLayer.emplace(layer, std::pair(isTiedHead(name) ? std::string(embeddingName) : name,
                                                         &value.tensor().shape));
                }
            }
        }
        TensorTable slices;
        for (const auto& [layer, slice] : byLayer)
            slices.obtain(slice.first, *slice.second);
        return std::move(slices.all());
    }

    void addTensors() {
        const std::deque<Tensor> slices = firstSlices();
        std::vector<const Tensor*> all;
        std::map<std::string, const Shape*> ofLatents;
        for (const Tensor& slice : slices) {
            all.push_back(&slice);
            if (slice.name.find(".linear_kv_") != std::string::npos && slice.shape.size() == 2)
                ofLatents.emplace(NumberedName::of(slice.name).rest, &slice.shape);
        }
        LayerImpl impl = m_details->impl.value_or(LayerImpl());
        // Uncut, the projection gives the entire latent, and the key's rotary part too.
        if (m_degrees.tp > 1 && ofLatents.size() == 2)
            impl.cutsLatents = ofLatents.begin()->second->front() <= ofLatents.rbegin()->second->back();
        if (m_details->impl)
            m_details->impl = impl;
        const Cutter cutter(all, m_degrees, impl, m_builder.options.rules);
        for (const Tensor& slice : slices) {
            const Split split = cutter.splitOf(slice);
            Shape shape = slice.shape;
            if (split.kind == SplitKind::Axis && split.axis < std::ssize(shape))
                shape[split.axis] = checkedMultiply(shape[split.axis], cutter.degreeOf(slice));
            const Tensor& tensor = m_builder.tensors.obtain(slice.name, shape);
            m_slices.emplace(&tensor, cutter.slicesOf(tensor, split));
        }
    }

    void addWeights(const RankFile& file) {
        std::vector<std::vector<Held>>& chunks = m_held.emplace_back();
        for (const NamedValues& entries : file.chunks) {
            std::vector<Held>& held = chunks.emplace_back();
            for (const auto& [name, value] : entries) {
                if (!value.isTensor() || name.ends_with(extraStateKey)) {
                    addExtra(file, name, value);
                    continue;
                }
                Tensor& tensor = *m_builder.tensors.find(isTiedHead(name) ? std::string(embeddingName) : name);
                const bool isExpert = NumberedName::of(name).expert.has_value();
                const bool isShared =
                    m_degrees.pp > 1 && tensor.name == embeddingName && isTiedHead(std::string(headName));
                const SlicePtr slice = m_slices.at(&tensor)[isExpert ? file.rank.expertTp : file.rank.tp];
                addPart(tensor, role::weight, value.tensor().dtype,
                        {slice, m_builder.placementOf(file.file, value.tensor())});
                if (m_degrees.pp > 1 || tensor.name == name)
                    held.push_back({&tensor, slice, name, isExpert, isShared});
            }
        }
    }

    void addExtra(const RankFile& file, const std::string& name, const py::Value& value) {
        if (file.root.isNone())
            return;
        if (m_extras.insert(name).second)
            keepExtraState(m_builder.layout.state, name, value);
        else
            m_builder.markDuplicates(file.file, value);
    }

    void readOptimizer(const py::List& optimizers) {
        readGradScaler(m_builder, optimizers.front()["grad_scaler"], *m_details);
        const bool isDistributed = m_details->hasDistributedOptimizer = !innerStateOf(optimizers.front()).find("state");
        std::vector<FileId> ids;
        for (std::size_t index = 0; index < m_files.size() && isDistributed; ++index) {
            const RankFile& file = m_files[index];
            ids.push_back(m_builder.expect(fmt::format("{}/{}", file.folder, flatStateFile),
                                           m_builder.layout.files[file.file].rank));
        }
        py::List gathered(ids.size());
        m_builder.loadTorch(ids, [&](std::size_t index, const py::Value& root) { gathered[index] = root; });
        for (Finding& finding : m_builder.layout.findings) {
            if (finding.file.ends_with(flatStateFile)) {
                finding.code = finding::missingOptimizer;
                finding.advice += " `merge --allow-loss` writes the weights without their masters.";
            }
        }
        m_builder.layout.flavour = isDistributed ? "distributed optimizer" : "";
        try {
            StatePlacer placer(m_builder);
            for (std::size_t index = 0; index < m_files.size() && m_builder.layout.whole(); ++index)
                isDistributed ? placeBuffers(placer, index, ids[index], gathered[index]) : placeStates(placer, index);
            placer.commit();
        } catch (const Error& error) {
            reportUnreadState(m_builder, error.what());
        }
    }

    /// Only the first data-parallel rank of each optimizer has its buffers, and the experts' optimizer comes last.
    void placeBuffers(StatePlacer& placer, std::size_t index, FileId id, const py::Value& saved) const {
        const Rank& rank = m_files[index].rank;
        const py::List optimizers = saved.isSequence() ? saved.elements() : py::List{saved};
        std::vector<FlatBuffer> buffers;
        for (const py::Value& optimizer : optimizers)
            if (optimizer.truth())
                std::ranges::move(gatheredBuffersIn(optimizer, id), std::back_inserter(buffers));
        std::span<const FlatBuffer> left = buffers;
        for (const bool ofExperts : {false, true}) {
            if (rank.inStage >= (ofExperts ? m_degrees.expertTp * m_degrees.ep : m_degrees.tp))
                continue;
            for (const std::vector<Held>& chunk : m_held[index]) {
                const std::vector<Held> parameters = parametersOf(chunk, m_degrees, ofExperts);
                if (parameters.empty())
                    continue;
                const bool isFirst = rank.pp == 0 && &chunk == m_held[index].data();
                left = placer.place(parameters, left,
                                    bucketLimitOf(m_args, m_builder.layout.topology.dp, {.isFirst = isFirst}));
            }
        }
        requireAllPlaced(left);
    }

    void placeStates(StatePlacer& placer, std::size_t index) const {
        const RankFile& file = m_files[index];
        for (const py::Value& optimizer : optimizersIn(file.root["optimizer"])) {
            const py::Value& inner = innerStateOf(optimizer);
            std::map<Index, py::Value> states;
            for (const auto& [number, state] : inner.at("state").items())
                states.emplace(number.integer(), state);
            const py::List& groups = inner.at("param_groups").elements();
            const py::Value& masters = optimizer["fp32_from_fp16_params"];
            for (std::size_t group = 0; group < groups.size(); ++group) {
                const std::vector<Held> members = membersOf(groups[group], index);
                const py::List& numbers = groups[group].at("params").elements();
                if (members.size() != numbers.size() ||
                    (!masters.isNone() && (masters.elements().size() != groups.size() ||
                                           masters.elements()[group].elements().size() != numbers.size())))
                    refuse("a group in {} does not have the members that Megatron's rule gives it", file.folder);
                for (std::size_t position = 0; position < members.size(); ++position) {
                    py::Value state = states[numbers[position].integer()];
                    state = state.isMapping() ? state.without({"step"}) : py::makeDict();
                    if (!masters.isNone())
                        state = state.with("fp32_param", masters.elements()[group].elements()[position]);
                    placeState(placer, file, members[position], state);
                }
            }
        }
    }

    std::vector<Held> membersOf(const py::Value& group, std::size_t index) const {
        std::vector<Held> members;
        for (const std::vector<Held>& chunk : m_held[index])
            for (const Held& parameter : parametersOf(chunk, m_degrees, group["is_expert_parallel"].truth()))
                if (kindOfParameter(*parameter.tensor, m_args) == kindOfGroup(group))
                    members.push_back(parameter);
        return members;
    }

    void placeState(StatePlacer& placer, const RankFile& file, const Held& parameter, const py::Value& state) const {
        for (const auto& [key, value] : state.items()) {
            if (!value.isTensor() || value.tensor().shape != parameter.slice->shape)
                refuse("the {} that should be that of {} has another shape", key.string(), parameter.name);
            placer.place(parameter, roleOfState(key.string()), value.tensor().dtype,
                         m_builder.placementOf(file.file, value.tensor()), !parameter.isExpert);
        }
    }

    /// With fewer tensor ranks for the experts, some slices are saved more often than others.
    void completeReplicas() const {
        for (Tensor& tensor : m_builder.tensors.all())
            for (Content& content : tensor.contents)
                for (Replica& replica : std::span(content.replicas).subspan(1))
                    for (const Part& part : content.replicas.front())
                        if (std::ranges::count(replica, part.slice, &Part::slice) == 0)
                            replica.push_back(part);
    }

    LayoutBuilder& m_builder;
    std::shared_ptr<Details> m_details = std::make_shared<Details>();
    std::vector<RankFile> m_files;
    Degrees m_degrees;
    py::Value m_args;
    std::unordered_map<const Tensor*, std::vector<SlicePtr>> m_slices;
    /// This lists what each file holds, chunk by chunk.
    std::vector<std::vector<std::vector<Held>>> m_held;
    std::set<std::string> m_extras;
};

} // namespace

void readTorch(LayoutBuilder& builder) {
    TorchReader(builder).run();
}

} // namespace shardscope::megatron
