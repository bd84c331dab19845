#include "engine/formats/dcp/metadata.h"

#include "engine/containers/pickle.h"

namespace shardscope::dcp {
namespace {

py::Value metadataObject(std::string_view type, py::Value state) {
    return py::makeInstance("torch.distributed.checkpoint.metadata", type, std::move(state));
}

py::Value storageOf(const Description& value) {
    if (!value.dtype)
        return metadataObject("BytesStorageMetadata", {});
    py::List boxes;
    for (const StoredChunk& chunk : value.chunks)
        boxes.push_back(metadataObject(
            "ChunkStorageMetadata",
            py::makeDict({{"offsets", py::makeSize(chunk.box->offset)}, {"sizes", py::makeSize(chunk.box->size)}})));
    const py::Value properties = py::makeTuple(
        {py::makeGlobal("torch", nameOf(*value.dtype)),
         py::makeCall(py::makeGlobal("torch.serialization", "_get_layout"), {"torch.strided"}), false,
         py::makeCall(py::makeGlobal("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"), {0}), false});
    return metadataObject("TensorStorageMetadata",
                          py::makeDict({{"properties", metadataObject("TensorProperties", properties)},
                                        {"size", py::makeSize(value.shape)},
                                        {"chunks", py::makeList(std::move(boxes))}}));
}

using Add = std::function<void(const py::Value& key, const py::Value& value)>;

void addPlaces(const Layout& output, const Description& value, const Add& add) {
    const py::Value key = keyOf(value.path);
    for (Index number = 0; const StoredChunk& chunk : value.chunks) {
        py::Items index{{"fqn", key}, {"index", value.dtype ? py::Value(number++) : py::Value()}};
        if (value.dtype)
            index.emplace_back("offset", py::makeSize(chunk.box->offset));
        const std::string& file = output.files[chunk.file].name;
        add(metadataObject("MetadataIndex", py::makeDict(std::move(index))),
            py::makeInstance("torch.distributed.checkpoint.filesystem", "_StorageInfo",
                             py::makeDict({{"relative_path", file.substr(file.rfind('/') + 1)},
                                           {"offset", chunk.bytes.begin},
                                           {"length", chunk.bytes.size()}})));
    }
}

} // namespace

std::string metadataOf(const Layout& output, const Listed& shared, const Listed& own) {
    const auto dictOf = [&](const std::function<void(const Description&, const Add&)>& describe) {
        return py::StreamedDict{.produce = [&shared, &own, describe](const Add& add) {
            for (const Listed* values : {&shared, &own})
                for (const Description& value : *values)
                    describe(value, add);
        }};
    };
    const std::vector dicts{
        dictOf([](const Description& value, const Add& add) { add(keyOf(value.path), storageOf(value)); }),
        dictOf([](const Description& value, const Add& add) { add(keyOf(value.path), py::makeTuple(value.path)); }),
        dictOf([&](const Description& value, const Add& add) { addPlaces(output, value, add); })};
    return py::writePickle(metadataObject("Metadata", py::makeDict({{"state_dict_metadata", dicts[0].placeholder},
                                                                    {"planner_data", dicts[1].placeholder},
                                                                    {"storage_data", dicts[2].placeholder},
                                                                    {"storage_meta", {}},
                                                                    {"version", "1.0.0"}})),
                           {}, dicts);
}

} // namespace shardscope::dcp
