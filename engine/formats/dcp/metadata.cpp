#include "engine/formats/dcp/metadata.h"

#include "engine/containers/pickle.h"

namespace shardscope::dcp {
namespace {

py::Value metadataObject(std::string_view type, py::Value state) {
    return py::makeInstance("torch.distributed.checkpoint.metadata", type, std::move(state));
}

} // namespace

void describeIn(Listed& contents, const Path& path, std::optional<DType> dtype, const Shape& shape,
                const std::vector<StoredChunk>& chunks) {
    const py::Value key = keyOf(path);
    py::List boxes;
    for (const StoredChunk& chunk : chunks) {
        const py::Value offset = py::makeSize(chunk.box.offset);
        py::Items index{{"fqn", key}, {"index", dtype ? py::Value(boxes.size()) : py::Value()}};
        if (dtype)
            index.emplace_back("offset", offset);
        contents.places.emplace_back(metadataObject("MetadataIndex", py::makeDict(std::move(index))),
                                     py::makeInstance("torch.distributed.checkpoint.filesystem", "_StorageInfo",
                                                      py::makeDict({{"relative_path", chunk.file},
                                                                    {"offset", chunk.bytes.begin},
                                                                    {"length", chunk.bytes.size()}})));
        boxes.push_back(metadataObject("ChunkStorageMetadata",
                                       py::makeDict({{"offsets", offset}, {"sizes", py::makeSize(chunk.box.size)}})));
    }
    contents.paths.emplace_back(key, py::makeTuple(path));
    if (!dtype)
        return void(contents.descriptions.emplace_back(key, metadataObject("BytesStorageMetadata", {})));
    const py::Value properties = py::makeTuple(
        {py::makeGlobal("torch", nameOf(*dtype)),
         py::makeCall(py::makeGlobal("torch.serialization", "_get_layout"), {"torch.strided"}), false,
         py::makeCall(py::makeGlobal("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"), {0}), false});
    contents.descriptions.emplace_back(
        key, metadataObject("TensorStorageMetadata",
                            py::makeDict({{"properties", metadataObject("TensorProperties", properties)},
                                          {"size", py::makeSize(shape)},
                                          {"chunks", py::makeList(std::move(boxes))}})));
}

std::string metadataOf(const Listed& shared, const Listed& own) {
    const auto both = [&](py::Items Listed::* member) {
        py::Items items = shared.*member;
        items.insert(items.end(), (own.*member).begin(), (own.*member).end());
        return py::makeDict(std::move(items));
    };
    return py::writePickle(
        metadataObject("Metadata", py::makeDict({{"state_dict_metadata", both(&Listed::descriptions)},
                                                 {"planner_data", both(&Listed::paths)},
                                                 {"storage_data", both(&Listed::places)},
                                                 {"storage_meta", {}},
                                                 {"version", "1.0.0"}})));
}

} // namespace shardscope::dcp
