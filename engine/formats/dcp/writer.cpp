// This writes as FSDP saves: every tensor is cut along its first axis, and each rank has one file.

#include "engine/formats/common/full_state_dicts.h"
#include "engine/formats/common/optimizer_defaults.h"
#include "engine/formats/common/own_metadata.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/dcp/metadata.h"
#include "engine/support/text.h"

namespace shardscope::dcp {
namespace {

Path joined(Path path, const Path& more) {
    path.insert(path.end(), more.begin(), more.end());
    return path;
}

/// DCP gives each entry of such a list a key of its own.
bool isOpenedUp(const py::Value& value) {
    return value.kind() == py::Kind::List && std::ranges::any_of(value.elements(), [](const py::Value& each) {
               return each.isMapping() || each.isTensor() || isOpenedUp(each);
           });
}

class Writer {
public:
    explicit Writer(TargetBuilder& builder) : m_builder(builder), m_source(builder.source) {
        const auto* details = dynamic_cast<const Details*>(m_source.details.get());
        m_details = details ? *details : Details();
        m_details.isInTwoFolders |= !details && m_source.trainer;
    }

    void run() {
        m_builder.requireFullTensors();
        m_builder.expectPieces(ranks(), {700});
        m_builder.target.layout.topology.dp = ranks();
        beginFolder(m_details.isInTwoFolders ? fsdpModelFolder : "");
        addModel();
        if (m_details.isInTwoFolders) {
            addOtherState();
            endFolder();
            m_builder.require("FSDP with state_dict_type SHARDED_STATE_DICT, at any world size");
            if (!hasOptimizer())
                return;
            beginFolder(fsdpOptimizerFolder);
            addOptimizer();
            return endFolder();
        }
        addOptimizer();
        addOtherState();
        endFolder();
        stateRequirements();
    }

private:
    int ranks() const { return m_builder.reshape.dp.value_or(m_source.topology.dp); }

    void stateRequirements() const {
        std::vector<std::string> optimizers;
        for (const OptimizerPlace& place : m_details.optimizers)
            optimizers.push_back(fmt::format("'{}'", keyOf(place.path)));
        if (!m_details.sideKeys)
            m_builder.require(fmt::format(
                "torch.distributed.checkpoint.load {}, with the model {}{}",
                m_hasRankMetadata ? "on " + counted(ranks(), "rank") : "at any world size",
                m_details.model.empty() ? "at the top level" : fmt::format("under '{}'", keyOf(m_details.model)),
                m_source.state.groups.empty() ? "" : " and the optimizer under " + join(optimizers, " and ")));
        // A rank's position in its part of the data means nothing once the data is divided anew.
        const py::Value& loader = m_source.state.other["dataloader"];
        if (!loader.isMapping() || !loader.find("dp_rank_0"))
            return;
        const auto saved = std::ranges::count_if(loader.items(), [](const auto& item) {
            return matchNumbers(keyOf({item.first}), "dp_rank_{}").has_value();
        });
        m_builder.require(fmt::format("torchtitan: a folder named step-{}, and a data-parallel size of {}; at another "
                                      "size, exclude_from_loading = [\"dataloader\"], which starts the data anew",
                                      m_source.state.step.value_or(0), saved));
    }

    void beginFolder(std::string_view folder) {
        m_folder = folder;
        m_firstFile = static_cast<FileId>(m_builder.target.layout.files.size());
        for (int rank = 0; rank < m_builder.target.layout.topology.dp; ++rank)
            m_builder.addFile(fmt::format("{}__{}_0.distcp", folder, rank), rank);
    }

    /// A rank that finds no common metadata reads its own. That lists all chunks, as the rank may need any of them.
    void endFolder() {
        constexpr Index mostListedChunks = 2'000'000;
        const Listed shared = std::exchange(m_shared, {});
        const std::vector<Listed> own = std::exchange(m_own, {});
        Index chunks = 0;
        for (const Description& value : shared)
            chunks += std::ssize(value.chunks);
        const bool isTooLarge = std::ssize(own) * chunks > mostListedChunks;
        if (isTooLarge)
            m_builder.target.dropped.push_back(
                fmt::format("the ranks' own values but those of rank 0, which would take metadata for more than {} "
                            "chunks",
                            formatCount(mostListedChunks)));
        if (own.empty() || isTooLarge)
            return m_builder.appendBytes(
                m_builder.addFile(m_folder + std::string(metadataFile)),
                metadataOf(m_builder.target.layout, shared, own.empty() ? Listed() : own.front()));
        for (int rank = 0; rank < ranks(); ++rank)
            m_builder.appendBytes(m_builder.addFile(fmt::format("{}__{}.metadata", m_folder, rank), rank),
                                  metadataOf(m_builder.target.layout, shared, own[rank]));
        m_hasRankMetadata = true;
        std::ranges::copy_if(m_source.findings, std::back_inserter(m_builder.target.layout.findings),
                             [](const Finding& finding) { return finding.code == ownValuesFinding; });
        if (ranks() != m_source.topology.dp)
            m_builder.warn(fmt::format("{} saved values of their own, which the new ranks take in turn",
                                       counted(m_source.topology.dp, "rank")));
    }

    StoredChunk append(FileId file, Box box, const py::Value& value) const {
        return {std::make_shared<const Box>(std::move(box)), file, m_builder.appendArchive(file, value)};
    }

    void describe(const Path& path, std::optional<DType> dtype, const Shape& shape, std::vector<StoredChunk> chunks) {
        if (!m_keys.insert(keyOf(path)).second)
            refuse("two values would have the key {}", keyOf(path));
        m_shared.push_back({path, dtype, shape, std::move(chunks)});
    }

    std::vector<StoredChunk> store(const Tensor& tensor, const Content& content) {
        std::vector<StoredChunk> chunks;
        std::vector<SlicePtr>& slices = m_slices[tensor.shape];
        for (const Box& box : slices.empty() ? rowsByRank(tensor.shape, ranks()) : std::vector<Box>())
            slices.push_back(boxSlice(box));
        chunks.reserve(slices.size());
        for (const SlicePtr& slice : slices) {
            const FileId file = m_firstFile + static_cast<FileId>(chunks.size());
            const auto [address, bytes] = m_builder.appendLoneTensor(file, content.dtype, slice->shape);
            m_builder.addPart(tensor, content.role, content.dtype, 0,
                              {slice, Placement::single(elementsOf(slice->shape), address)});
            chunks.push_back({{slice, &slice->blocks.at(0).box}, file, bytes});
        }
        return chunks;
    }

    void addValue(const Path& path, const py::Value& value) {
        if (const auto own = m_details.ownValues.find(keyOf(path)); own != m_details.ownValues.end()) {
            addOwnValues(path, own->second);
        } else if (value.isMapping() && value.truth()) {
            for (const auto& [key, child] : value.items())
                addValue(joined(path, {keyOf({key})}), child);
        } else if (isOpenedUp(value)) {
            for (std::size_t index = 0; index < value.elements().size(); ++index)
                addValue(joined(path, {index}), value.elements()[index]);
        } else {
            const Shape shape = value.isTensor() ? value.tensor().shape : Shape();
            describe(path, value.isTensor() ? std::optional(value.tensor().dtype) : std::nullopt, shape,
                     {append(m_firstFile, fullBox(shape), value)});
        }
    }

    void addOwnValues(const Path& path, const py::List& values) {
        m_own.resize(ranks());
        for (int rank = 0; rank < ranks(); ++rank) {
            const py::Value& value = values[rank % values.size()];
            const Shape shape = value.isTensor() ? value.tensor().shape : Shape();
            const FileId file = m_firstFile + rank;
            m_own[rank].push_back({path,
                                   value.isTensor() ? std::optional(value.tensor().dtype) : std::nullopt,
                                   shape,
                                   {append(file, fullBox(shape), value)}});
        }
    }

    void addModel() {
        std::vector<Path> roots{m_details.model};
        if (m_details.modelTwin)
            roots.push_back(*m_details.modelTwin);
        for (const Tensor& tensor : m_source.tensors) {
            const Content* weights = tensor.kind == TensorKind::Nameless ? nullptr : tensor.bestWeights();
            if (!weights)
                continue;
            const std::vector<StoredChunk> chunks = store(tensor, *weights);
            std::vector names{tensor.name};
            names.insert(names.end(), tensor.aliases.begin(), tensor.aliases.end());
            for (const std::string& name : names) {
                if (const auto outside = m_details.outside.find(name); outside != m_details.outside.end())
                    describe(outside->second, weights->dtype, tensor.shape, chunks);
                else
                    for (const Path& root : roots)
                        describe(joined(root, {name}), weights->dtype, tensor.shape, chunks);
            }
        }
        if (!m_source.format.starts_with("megatron"))
            for (const auto& [name, value] : m_source.state.moduleExtras)
                for (const Path& root : roots)
                    addValue(joined(root, {name}), value);
        else if (!m_source.state.moduleExtras.empty())
            m_builder.warn("the layers' _extra_state is not kept");
    }

    /// Returns None for state that has no name, unless the loading run keeps it by number.
    py::Value keyInOptimizer(std::size_t group, std::size_t position) const {
        const std::vector<ParameterGroup>& groups = m_source.state.groups;
        if (m_details.numbersOfGroup.size() == groups.size() &&
            m_details.numbersOfGroup[group].size() == groups[group].members.size())
            return m_details.numbersOfGroup[group][position];
        const Tensor& tensor = m_source.tensors[groups[group].members[position]];
        return tensor.kind == TensorKind::Nameless ? py::Value() : py::Value(tensor.name);
    }

    bool hasOptimizer() const {
        for (std::size_t group = 0; group < m_source.state.groups.size(); ++group)
            for (std::size_t position = 0; position < m_source.state.groups[group].members.size(); ++position)
                if (!keyInOptimizer(group, position).isNone())
                    return true;
        return false;
    }

    void addOptimizer() {
        const std::vector<std::size_t> optimizers = optimizersOfGroups(m_source, m_details.optimizerOfGroup);
        std::vector<Index> groupsWritten(m_details.optimizers.size());
        for (const ParameterGroup& group : m_source.state.groups) {
            const std::size_t index = &group - m_source.state.groups.data();
            const std::size_t optimizer = optimizers[index];
            const OptimizerPlace& place = m_details.optimizers[optimizer];
            const auto inOptimizer = [&](const Path& path) {
                return joined(place.path, place.isFlat ? Path{keyOf(path)} : path);
            };
            py::List names;
            for (std::size_t position = 0; position < group.members.size(); ++position) {
                const Tensor& tensor = m_source.tensors[group.members[position]];
                if (keyInOptimizer(index, position).isNone())
                    continue;
                const std::string name = keyOf({names.emplace_back(keyInOptimizer(index, position))});
                for (const auto& [key, value] : torchScalarsOf(m_source, tensor))
                    addValue(inOptimizer({"state", name, key}), value);
                for (const Content& content : tensor.contents)
                    if (role::isMoment(content.role))
                        describe(inOptimizer({"state", name, content.role}), content.dtype, tensor.shape,
                                 store(tensor, content));
            }
            if (names.empty() && !group.members.empty())
                continue;
            const py::Value hyperparameters = hyperparametersOf(m_builder, group.hyperparameters, index);
            if (!hyperparameters.find("lr") && index == 0)
                m_builder.require("DefaultLoadPlanner(allow_partial_load=True): the source records no learning rate, "
                                  "so the run keeps its own");
            for (const py::Value& owner : place.isFlat ? names : py::List{groupsWritten[optimizer]++}) {
                py::Value saved = place.isFlat ? hyperparameters : hyperparameters.with("params", py::makeList(names));
                const auto recorded =
                    m_details.recordedNames.find(place.isFlat    ? keyOf({owner})
                                                 : names.empty() ? ""
                                                                 : m_source.tensors[group.members.front()].name);
                if (recorded != m_details.recordedNames.end())
                    saved = saved.with("param_names", recorded->second);
                for (const auto& [key, value] : saved.items())
                    addValue(inOptimizer({"param_groups", owner, key}), value);
            }
        }
    }

    void addOtherState() {
        const TrainingState& state = m_source.state;
        py::Items side;
        for (const auto& [key, value] : state.other.items()) {
            if (m_details.sideKeys && m_details.sideKeys->contains(keyOf({key})))
                side.emplace_back(key, value);
            else
                addValue({keyOf({key})}, value);
        }
        if (m_details.sideKeys)
            m_builder.appendArchive(m_builder.addFile(std::string(sideFile)), py::makeDict(std::move(side)));
        if (!state.scheduler.isNone() && !(m_source.trainer && m_details.isInTwoFolders))
            addValue({m_details.schedulerKey}, state.scheduler);
        if (state.step && m_source.format != "dcp" && !m_details.sideKeys && !state.other.find("step"))
            addValue({"step"}, *state.step);
        if (state.lossScale.value_or(1) != 1)
            m_builder.warn("DCP has no place for DeepSpeed's loss scaler; only the scale is noted");
        addValue({std::string(ownMetadataKey)}, toText(toJson(ownMetadataOf(m_source, true))));
    }

    TargetBuilder& m_builder;
    const Layout& m_source;
    Details m_details;
    /// These belong to the checkpoint that is being written. The folder ends with a slash, and the file is rank 0's.
    std::string m_folder;
    FileId m_firstFile = 0;
    std::set<std::string> m_keys;
    std::map<Shape, std::vector<SlicePtr>> m_slices;
    Listed m_shared;
    /// This is empty, or has what only each rank's own metadata lists.
    std::vector<Listed> m_own;
    bool m_hasRankMetadata = false;
};

} // namespace

std::vector<Box> rowsByRank(const Shape& shape, int ranks) {
    if (shape.empty() || elementsOf(shape) == 0)
        return {fullBox(shape)};
    const Index rows = ceilDiv(shape.front(), ranks);
    std::vector<Box> boxes;
    for (Index first = 0; first < shape.front(); first += rows) {
        Box& box = boxes.emplace_back(fullBox(shape));
        box.offset.front() = first;
        box.size.front() = std::min(rows, shape.front() - first);
    }
    return boxes;
}

std::vector<std::size_t> optimizersOfGroups(const Layout& source, const std::vector<std::size_t>& saved) {
    const std::size_t groups = source.state.groups.size();
    if (saved.size() == groups)
        return saved;
    if (groups > 0 && !saved.empty() && saved.back() > 0)
        refuse("the source's {} optimizers have {} in all, and the output would have {}", saved.back() + 1,
               counted(std::ssize(saved), "group"), groups);
    return std::vector<std::size_t>(groups);
}

void takeKeysOf(const Layout& example, Layout& source) {
    const auto* own = dynamic_cast<const Details*>(source.details.get());
    const auto details = std::make_shared<Details>(dynamic_cast<const Details&>(*example.details));
    details->ownValues = own ? own->ownValues : decltype(details->ownValues)();
    source.details = details;
}

void write(TargetBuilder& builder) {
    Writer(builder).run();
}

} // namespace shardscope::dcp
