// This writes as FSDP saves: every tensor is cut along its first axis, and each rank has one file.

#include "engine/containers/pickle.h"
#include "engine/formats/common/optimizer_defaults.h"
#include "engine/formats/common/own_metadata.h"
#include "engine/formats/common/state_dict.h"
#include "engine/formats/dcp/dcp.h"

namespace shardscope::dcp {
namespace {

py::Value metadataObject(std::string_view type, py::Value state) {
    return py::makeInstance("torch.distributed.checkpoint.metadata", type, std::move(state));
}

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
        m_builder.target.layout.topology.dp = m_builder.reshape.dp.value_or(m_source.topology.dp);
        beginFolder(m_details.isInTwoFolders ? fsdpModelFolder : "");
        addModel();
        if (m_details.isInTwoFolders) {
            addOtherState();
            endFolder();
            m_builder.require("FSDP with state_dict_type SHARDED_STATE_DICT, at any world size");
            if (std::ranges::none_of(m_source.tensors,
                                     [](const Tensor& t) { return t.group && t.kind != TensorKind::Nameless; }))
                return;
            beginFolder(fsdpOptimizerFolder);
            addOptimizer();
            return endFolder();
        }
        addOptimizer();
        addOtherState();
        endFolder();
        m_builder.require(fmt::format(
            "torch.distributed.checkpoint.load at any world size, with the model under '{}'{}", keyOf(m_details.model),
            m_source.state.groups.empty() ? ""
                                          : fmt::format(" and the optimizer under '{}'", keyOf(m_details.optimizer))));
    }

private:
    void beginFolder(std::string_view folder) {
        m_folder = folder;
        m_firstFile = static_cast<FileId>(m_builder.target.layout.files.size());
        for (int rank = 0; rank < m_builder.target.layout.topology.dp; ++rank)
            m_builder.addFile(fmt::format("{}__{}_0.distcp", folder, rank), rank);
    }

    void endFolder() {
        const py::Value metadata = metadataObject(
            "Metadata", py::makeDict({{"state_dict_metadata", py::makeDict(std::exchange(m_descriptions, {}))},
                                      {"planner_data", py::makeDict(std::exchange(m_paths, {}))},
                                      {"storage_data", py::makeDict(std::exchange(m_places, {}))},
                                      {"storage_meta", {}},
                                      {"version", "1.0.0"}}));
        m_builder.appendBytes(m_builder.addFile(m_folder + std::string(metadataFile)), py::writePickle(metadata));
    }

    struct Stored {
        Box box;
        FileId file;
        Range bytes;
    };

    void describe(const Path& path, std::optional<DType> dtype, const Shape& shape, const std::vector<Stored>& chunks) {
        const py::Value key = keyOf(path);
        if (!m_keys.insert(key.string()).second)
            refuse("two values would have the key {}", key.string());
        py::List boxes;
        for (const Stored& chunk : chunks) {
            const py::Value offset = py::makeSize(chunk.box.offset);
            py::Items index{{"fqn", key}, {"index", dtype ? py::Value(boxes.size()) : py::Value()}};
            if (dtype)
                index.emplace_back("offset", offset);
            m_places.emplace_back(
                metadataObject("MetadataIndex", py::makeDict(std::move(index))),
                py::makeInstance("torch.distributed.checkpoint.filesystem", "_StorageInfo",
                                 py::makeDict({{"relative_path",
                                                m_builder.target.layout.files[chunk.file].name.substr(m_folder.size())},
                                               {"offset", chunk.bytes.begin},
                                               {"length", chunk.bytes.size()}})));
            boxes.push_back(metadataObject(
                "ChunkStorageMetadata", py::makeDict({{"offsets", offset}, {"sizes", py::makeSize(chunk.box.size)}})));
        }
        m_paths.emplace_back(key, py::makeTuple(path));
        if (!dtype)
            return void(m_descriptions.emplace_back(key, metadataObject("BytesStorageMetadata", {})));
        const py::Value properties = py::makeTuple(
            {py::makeGlobal("torch", nameOf(*dtype)),
             py::makeCall(py::makeGlobal("torch.serialization", "_get_layout"), {"torch.strided"}), false,
             py::makeCall(py::makeGlobal("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"), {0}),
             false});
        m_descriptions.emplace_back(
            key, metadataObject("TensorStorageMetadata",
                                py::makeDict({{"properties", metadataObject("TensorProperties", properties)},
                                              {"size", py::makeSize(shape)},
                                              {"chunks", py::makeList(std::move(boxes))}})));
    }

    std::vector<Stored> store(const Tensor& tensor, const Content& content) {
        const Shape& shape = tensor.shape;
        const bool isCut = !shape.empty() && elementsOf(shape) > 0;
        const Index rows = isCut ? ceilDiv(shape.front(), m_builder.target.layout.topology.dp) : 0;
        std::vector<Stored> chunks;
        for (FileId rank = 0; rank == 0 || (isCut && rank * rows < shape.front()); ++rank) {
            const FileId file = m_firstFile + rank;
            Box box = fullBox(shape);
            if (isCut)
                std::tie(box.offset.front(), box.size.front()) =
                    std::pair(rank * rows, std::min(rows, shape.front() - rank * rows));
            const TargetBuilder::Slot slot = m_builder.addSlot(file, content.dtype, elementsOf(box.size));
            m_builder.addPart(tensor, content.role, content.dtype, 0,
                              {boxSlice(box), Placement::single(elementsOf(box.size), slot.address)});
            chunks.push_back({box, file, m_builder.appendArchive(file, slot.view(box.size))});
        }
        return chunks;
    }

    void addValue(const Path& path, const py::Value& value) {
        if (value.isMapping() && value.truth()) {
            for (const auto& [key, child] : value.items())
                addValue(joined(path, {keyOf({key})}), child);
        } else if (isOpenedUp(value)) {
            for (std::size_t index = 0; index < value.elements().size(); ++index)
                addValue(joined(path, {index}), value.elements()[index]);
        } else {
            const Shape shape = value.isTensor() ? value.tensor().shape : Shape();
            describe(path, value.isTensor() ? std::optional(value.tensor().dtype) : std::nullopt, shape,
                     {{fullBox(shape), m_firstFile, m_builder.appendArchive(m_firstFile, value)}});
        }
    }

    void addModel() {
        for (const Tensor& tensor : m_source.tensors) {
            const Content* weights = tensor.kind == TensorKind::Nameless ? nullptr : tensor.bestWeights();
            if (!weights)
                continue;
            const std::vector<Stored> chunks = store(tensor, *weights);
            const auto outside = m_details.outside.find(tensor.name);
            describe(outside == m_details.outside.end() ? joined(m_details.model, {tensor.name}) : outside->second,
                     weights->dtype, tensor.shape, chunks);
            for (const std::string& alias : tensor.aliases)
                describe(joined(m_details.model, {alias}), weights->dtype, tensor.shape, chunks);
        }
        if (m_source.format != "megatron")
            for (const auto& [name, value] : m_source.state.moduleExtras)
                addValue(joined(m_details.model, {name}), value);
        else if (!m_source.state.moduleExtras.empty())
            m_builder.warn("the layers' _extra_state is not kept");
    }

    Path inOptimizer(const Path& path) const {
        return joined(m_details.optimizer, m_details.isOptimizerFlat ? Path{keyOf(path)} : path);
    }

    void addOptimizer() {
        Index index = 0;
        for (const ParameterGroup& group : m_source.state.groups) {
            py::List names;
            for (const std::size_t member : group.members) {
                const Tensor& tensor = m_source.tensors[member];
                if (tensor.kind == TensorKind::Nameless)
                    continue;
                names.emplace_back(tensor.name);
                for (const auto& [key, value] : py::Items(scalarStateOf(m_source, tensor).items()))
                    addValue(inOptimizer({"state", tensor.name, key}),
                             key.string() == "step" && value.isNumber() ? stepTensor(value.number()) : value);
                for (const Content& content : tensor.contents)
                    if (role::isMoment(content.role))
                        describe(inOptimizer({"state", tensor.name, content.role}), content.dtype, tensor.shape,
                                 store(tensor, content));
            }
            if (names.empty() && !group.members.empty())
                continue;
            const py::Value hyperparameters =
                hyperparametersOf(m_builder, group.hyperparameters, &group - m_source.state.groups.data());
            if (!hyperparameters.find("lr") && &group == m_source.state.groups.data())
                m_builder.require("DefaultLoadPlanner(allow_partial_load=True): the source records no learning rate, "
                                  "so the run keeps its own");
            for (const py::Value& owner : m_details.isOptimizerFlat ? names : py::List{index++})
                for (const auto& [key, value] :
                     py::Items((m_details.isOptimizerFlat ? hyperparameters
                                                          : hyperparameters.with("params", py::makeList(names)))
                                   .items()))
                    addValue(inOptimizer({"param_groups", owner, key}), value);
        }
    }

    /// PyTorch's optimizers hold it as a tensor, and DCP loads into what is there.
    static py::Value stepTensor(double step) {
        const auto value = static_cast<float>(step);
        return py::makeLiteralTensor(DType::F32, {}, std::string(reinterpret_cast<const char*>(&value), sizeof value));
    }

    void addOtherState() {
        const TrainingState& state = m_source.state;
        for (const auto& [key, value] : state.other.items())
            addValue({keyOf({key})}, value);
        if (!state.scheduler.isNone() && !(m_source.trainer && m_details.isInTwoFolders))
            addValue({m_details.schedulerKey}, state.scheduler);
        if (state.step && m_source.format != "dcp" && !state.other.find("step"))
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
    py::Items m_descriptions;
    py::Items m_paths;
    py::Items m_places;
};

} // namespace

void write(TargetBuilder& builder) {
    Writer(builder).run();
}

} // namespace shardscope::dcp
