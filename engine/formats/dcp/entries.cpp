#include "engine/formats/dcp/entries.h"

#include "engine/containers/pickle.h"
#include "engine/formats/common/parameter_order.h"
#include "engine/support/text.h"

namespace shardscope::dcp {
namespace {

DType dtypeOf(const py::Value& properties) {
    // The class pickles itself as a tuple; before PyTorch 2.2 it was a plain dataclass.
    const py::Value state =
        properties.kind() == py::Kind::Object ? properties.node()->call->state.value_or(py::Value()) : py::Value();
    const std::string name =
        (state.isSequence() && state.truth() ? state.elements().front() : state["dtype"]).className();
    const std::optional<DType> dtype = dtypeNamed(name.substr(name.find('.') + 1));
    if (!dtype)
        refuse("a tensor has the unknown type '{}'", name);
    return *dtype;
}

struct Place {
    std::string file;
    Range bytes;
};
using Places = std::map<std::pair<std::string, Shape>, Place>;

Places placesOf(const py::Value& metadata, bool& isTransformed) {
    Places places;
    for (const auto& [index, info] : metadata.at("storage_data").items()) {
        isTransformed |= info["transform_descriptors"].truth();
        const std::string& file = info.at("relative_path").string();
        if (!isPlainName(file))
            refuse("it points outside its folder, to {}", file);
        const Index offset = info.at("offset").integer();
        places[{index.at("fqn").string(), index["offset"].isNone() ? Shape() : index["offset"].shape()}] = {
            file, {offset, checkedAdd(offset, info.at("length").integer())}};
    }
    return places;
}

class MetadataReader {
public:
    MetadataReader(LayoutBuilder& builder, const std::string& folder) : m_builder(builder), m_folder(folder) {}

    void read(const std::string& name) {
        py::Value metadata;
        const FileId file = m_builder.expect(m_folder + name);
        m_builder.parse(file, [&](const ByteSource& source) {
            if (source.size() > py::maxPickleBytes)
                refuse("it is over the limit of {}", formatBytes(py::maxPickleBytes));
            const std::string bytes = source.read(0, source.size());
            std::string_view rest = bytes;
            metadata = py::parsePickle(rest);
        });
        bool isTransformed = false;
        try {
            if (m_builder.isIntact(file))
                add(metadata, placesOf(metadata, isTransformed));
        } catch (const Error& error) {
            m_builder.reject(file, FileStatus::Damaged, "damaged_shard", fmt::format("is damaged: {}", error.what()));
            m_entries.clear();
            m_indices.clear();
        }
        if (isTransformed)
            refuse("its data is compressed by a DCP stream extension, which is not read");
    }

    /// DCP deals values that several ranks hold out among them, and lists its entries rank by rank. Its paths keep
    /// the order of the state dict, except that they list the stages of a pipeline backwards.
    std::vector<Entry> takeEntriesInOrder() {
        std::vector<Entry*> sorted;
        for (Entry& entry : m_entries)
            sorted.push_back(&entry);
        std::ranges::stable_sort(sorted, {}, [&](const Entry* entry) {
            const auto position = m_positions.find(entry->key);
            return position == m_positions.end() ? m_positions.size() : position->second;
        });
        if (std::ranges::is_sorted(sorted))
            return std::move(m_entries);
        std::vector<std::string> tensors;
        for (const Entry* entry : sorted)
            if (entry->dtype)
                tensors.push_back(entry->key);
        if (!layersAscend(tensors))
            return std::move(m_entries);
        std::vector<Entry> entries;
        for (Entry* entry : sorted)
            entries.push_back(std::move(*entry));
        return entries;
    }

private:
    void add(const py::Value& metadata, const Places& places) {
        const auto byKey = [](const py::Value& dict) {
            std::unordered_map<std::string_view, const py::Value*> values;
            if (dict.isMapping())
                for (const auto& [key, value] : dict.items())
                    values.emplace(key.string(), &value);
            return values;
        };
        const auto paths = byKey(metadata["planner_data"]);
        const auto megatron = byKey(metadata["mcore_data"]);
        for (const auto& [name, description] : metadata.at("state_dict_metadata").items()) {
            const std::string& key = name.string();
            const auto [index, isNew] = m_indices.try_emplace(key, m_entries.size());
            if (isNew)
                m_entries.push_back(
                    {key, paths.contains(key) && paths.at(key)->truth() ? paths.at(key)->elements() : Path{key}});
            Entry& entry = m_entries[index->second];
            if (std::ssize(entry.path) > py::maxPickleDepth / 2)
                refuse("{} is nested too deeply", key);
            if (!description.find("chunks")) {
                if (isNew)
                    addChunk(entry, {}, places);
                continue;
            }
            if (!isNew && (entry.shape != description.at("size").shape() || !entry.dtype))
                refuse("the ranks disagree about the shape of {}", key);
            entry.dtype = dtypeOf(description.at("properties"));
            entry.shape = description.at("size").shape();
            bytesOf(*entry.dtype, elementsOf(entry.shape));
            if (megatron.contains(key) && megatron.at(key)->find("nd_reformulated_orig_global_shape"))
                entry.originalShape = megatron.at(key)->at("nd_reformulated_orig_global_shape").shape();
            for (const py::Value& chunk : description["chunks"].elements())
                addChunk(entry, {chunk.at("offsets").shape(), chunk.at("sizes").shape()}, places);
        }
        if (metadata["planner_data"].isMapping())
            for (const auto& [key, path] : metadata["planner_data"].items())
                m_positions.try_emplace(key.string(), m_positions.size());
    }

    void addChunk(Entry& entry, Box box, const Places& places) {
        bool fits = box.offset.size() == entry.shape.size() && box.size.size() == entry.shape.size();
        if (fits && elementsOf(box.size) == 0 && elementsOf(entry.shape) > 0)
            return;
        for (std::size_t axis = 0; fits && axis < box.size.size(); ++axis)
            fits = box.offset[axis] >= 0 && checkedAdd(box.offset[axis], box.size[axis]) <= entry.shape[axis];
        if (!fits)
            refuse("a chunk of {} lies outside its shape {}", entry.key, formatShape(entry.shape));
        const auto place = places.find({entry.key, box.offset});
        if (place == places.end() && !entry.dtype)
            refuse("it does not say where {} is stored", entry.key);
        // Ranks that save without collectives each list the tensors that they all have.
        if (place == places.end() || !m_seen.emplace(entry.key, box.offset).second)
            return;
        const auto numbers = matchNumbers(place->second.file, "__{}_{}.distcp");
        const int rank = numbers ? std::min(numbers->front(), maxRanks - 1) : 0;
        m_builder.layout.topology.dp = std::max(m_builder.layout.topology.dp, rank + 1);
        entry.chunks.push_back(
            {std::move(box), m_builder.expect(m_folder + place->second.file, rank), place->second.bytes});
    }

    LayoutBuilder& m_builder;
    const std::string& m_folder;
    std::vector<Entry> m_entries;
    std::unordered_map<std::string, std::size_t> m_indices;
    std::unordered_map<std::string, std::size_t> m_positions;
    std::set<std::pair<std::string, Shape>> m_seen;
};

using ChunksOfFile = std::vector<std::pair<const Entry*, Chunk*>>;

void readChunks(File& file, const ByteSource& source, ChunksOfFile& chunks, PickleCache& cache) {
    std::ranges::stable_sort(chunks, {}, [](const auto& each) { return each.second->bytes.begin; });
    const Chunk* previous = nullptr;
    for (const auto& [entry, chunk] : chunks) {
        if (previous && previous->bytes == chunk->bytes) { // tied tensors share their archive
            std::tie(chunk->root, chunk->firstRecord) = std::pair(previous->root, previous->firstRecord);
        } else {
            if (previous && previous->bytes.end > chunk->bytes.begin)
                refuse("the metadata puts two chunks at its byte {}", chunk->bytes.begin);
            // Only a tensor in one chunk can become one of the user's values, which must know their own file.
            TorchFile read = readTorchFile(source.part(chunk->bytes.begin, chunk->bytes.size()),
                                           entry->chunks.size() > 1 ? &cache : nullptr);
            chunk->root = read.root;
            chunk->firstRecord = static_cast<std::int32_t>(file.records.size());
            file.records.insert(file.records.end(), read.records.begin(), read.records.end());
        }
        if (entry->dtype &&
            (chunk->root.tensor().shape != chunk->box.size || chunk->root.tensor().dtype != entry->dtype))
            refuse("its chunk of {} is {} {}, and the metadata says {} {}", entry->key,
                   nameOf(chunk->root.tensor().dtype), formatShape(chunk->root.tensor().shape), nameOf(*entry->dtype),
                   formatShape(chunk->box.size));
        previous = chunk;
    }
}

} // namespace

std::string keyOf(const Path& path) {
    std::vector<std::string> parts;
    for (const py::Value& part : path)
        parts.push_back(part.isString() ? part.string() : toText(py::describe(part)));
    return join(parts, ".");
}

std::vector<Entry> readEntries(LayoutBuilder& builder, const std::string& folder) {
    MetadataReader reader(builder, folder);
    int rankFiles = 0;
    for (const auto& [name, path] : builder.listing.files)
        if (const auto numbers = matchNumbers(name, folder + "__{}.metadata");
            numbers && !builder.listing.has(folder + std::string(metadataFile)))
            rankFiles = std::max(rankFiles, numbers->front() + 1);
    builder.checkPlausible(rankFiles);
    for (int rank = 0; rank < std::max(rankFiles, 1); ++rank)
        reader.read(rankFiles == 0 ? std::string(metadataFile) : fmt::format("__{}.metadata", rank));
    std::vector<Entry> entries = reader.takeEntriesInOrder();
    const bool knowsFiles = !entries.empty();
    for (const auto& [name, path] : builder.listing.files)
        if (knowsFiles && name.starts_with(folder) && name.ends_with(".distcp") && !builder.isExpected(name) &&
            path.stamp().size > 0)
            builder.addStray(name, "the metadata does not refer to it");

    std::vector<ChunksOfFile> byFile(builder.layout.files.size());
    for (Entry& entry : entries)
        for (Chunk& chunk : entry.chunks)
            byFile[chunk.file].emplace_back(&entry, &chunk);
    builder.task.begin("Reading headers", std::ssize(byFile));
    std::vector<PickleCache> caches(workerCount());
    parallelFor(std::ssize(byFile), [&](Index index, int worker) {
        const auto file = static_cast<FileId>(index);
        if (!byFile[file].empty())
            builder.parse(file, [&](const ByteSource& source) {
                readChunks(builder.layout.files[file], source, byFile[file], caches[worker]);
            });
        for (const auto& [entry, chunk] : byFile[file])
            chunk->root = builder.isIntact(file) ? chunk->root : py::Value();
        builder.task.advance(1);
    });
    return entries;
}

Placement placementOf(const LayoutBuilder& builder, const Chunk& chunk, const Shape& leading) {
    const Shape size(chunk.box.size.begin() + std::ssize(leading), chunk.box.size.end());
    if (chunk.root.isNone())
        return Placement::single(elementsOf(size), {chunk.file});
    py::TensorView view = chunk.root.tensor();
    for (std::size_t axis = 0; axis < leading.size(); ++axis)
        view.offset += leading[axis] * view.strides[axis];
    view.strides.erase(view.strides.begin(), view.strides.begin() + std::ssize(leading));
    view.shape = size;
    Address address = builder.addressOf(chunk.file, view);
    address.record += address.record < 0 ? 0 : chunk.firstRecord;
    return Placement::single(elementsOf(size), address, view.contiguous() ? Shape() : view.strides);
}

} // namespace shardscope::dcp
