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
                if (entry.dtype)
                    refuse("the ranks disagree about the shape of {}", key);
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
        if (place == places.end())
            return;
        const auto numbers = matchNumbers(place->second.file, "__{}_{}.distcp");
        const int rank = numbers ? std::min(numbers->front(), maxRanks - 1) : 0;
        m_builder.layout.topology.dp = std::max(m_builder.layout.topology.dp, rank + 1);
        const FileId file = m_builder.expect(m_folder + place->second.file, rank);
        // Each rank's metadata may list one stored chunk again, or a copy of its own.
        std::set<FileId>& holders = m_holders[{entry.key, box.offset, box.size}];
        if (holders.insert(file).second)
            (holders.size() == 1 ? entry.chunks : entry.copies).push_back({std::move(box), file, place->second.bytes});
    }

    LayoutBuilder& m_builder;
    const std::string& m_folder;
    std::vector<Entry> m_entries;
    std::unordered_map<std::string, std::size_t> m_indices;
    std::unordered_map<std::string, std::size_t> m_positions;
    std::map<std::tuple<std::string, Shape, Shape>, std::set<FileId>> m_holders;
};

using ChunksOfFile = std::vector<std::pair<const Entry*, Chunk*>>;

constexpr std::size_t chunksAtOnce = 256;

/// Each chunk is an archive of its own, with its pickle at the start and its directory at the end.
std::vector<ByteRange> headersOf(std::span<const ChunksOfFile::value_type> chunks) {
    constexpr Index usualBytes = 1280;
    std::vector<ByteRange> ranges;
    for (const auto& [entry, chunk] : chunks.first(std::min(chunks.size(), chunksAtOnce))) {
        const Index bytes = std::min(usualBytes, chunk->bytes.size());
        ranges.insert(ranges.end(), {{chunk->bytes.begin, bytes}, {chunk->bytes.end - bytes, bytes}});
    }
    return ranges;
}

void readChunks(File& file, const ByteSource& source, ChunksOfFile& chunks, PickleCache& cache) {
    std::ranges::stable_sort(chunks, {}, [](const auto& each) { return each.second->bytes.begin; });
    const Chunk* previous = nullptr;
    for (std::size_t number = 0; const auto& [entry, chunk] : chunks) {
        if (number++ % chunksAtOnce == 0)
            source.willRead(headersOf(std::span(chunks).subspan(number - 1)));
        if (previous && previous->bytes == chunk->bytes) { // tied tensors share their archive
            chunk->root = previous->root;
            chunk->firstRecord = previous->firstRecord;
            chunk->records = previous->records;
        } else {
            if (previous && previous->bytes.end > chunk->bytes.begin)
                refuse("the metadata puts two chunks at its byte {}", chunk->bytes.begin);
            // Only a tensor in one chunk can become one of the user's values, which must know their own file.
            TorchFile read = readTorchFile(source.part(chunk->bytes.begin, chunk->bytes.size()),
                                           entry->chunks.size() > 1 ? &cache : nullptr);
            chunk->root = read.root;
            chunk->firstRecord = static_cast<std::int32_t>(file.records.size());
            chunk->records = static_cast<std::int32_t>(read.records.size());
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

/// Ranks that save without collectives each write their data, and then their own metadata. Other saves give 0.
int ranksWithOwnMetadata(const Listing& listing, const std::string& folder) {
    int withMetadata = 0;
    int withData = 0;
    for (const auto& [name, path] : listing.files) {
        if (const auto numbers = matchNumbers(name, folder + "__{}.metadata"))
            withMetadata = std::max(withMetadata, numbers->front() + 1);
        if (const auto numbers = matchNumbers(name, folder + "__{}_{}.distcp"))
            withData = std::max(withData, numbers->front() + 1);
    }
    return withMetadata == 0 || listing.has(folder + std::string(metadataFile)) ? 0 : std::max(withMetadata, withData);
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
    const int rankFiles = ranksWithOwnMetadata(builder.listing, folder);
    builder.checkPlausible(rankFiles);
    for (int rank = 0; rank < std::max(rankFiles, 1); ++rank)
        reader.read(rankFiles == 0 ? std::string(metadataFile) : fmt::format("__{}.metadata", rank));
    std::vector<Entry> entries = reader.takeEntriesInOrder();
    const bool knowsFiles = !entries.empty() && std::ranges::none_of(builder.layout.files, [](const File& file) {
        return file.name.ends_with(metadataFile) && file.status != FileStatus::Ok;
    });
    for (const auto& [name, path] : builder.listing.files) {
        if (!knowsFiles || !name.starts_with(folder) || builder.isExpected(name))
            continue;
        if (name.ends_with(".distcp") && path.stamp().size > 0)
            builder.addStray(name, "the metadata does not refer to it");
        else if (const auto idle = matchNumbers(name, folder + "__{}_{}.distcp")) // a rank with nothing to save
            builder.layout.topology.dp = std::clamp(idle->front() + 1, builder.layout.topology.dp, maxRanks);
        else if (matchNumbers(name, folder + "__{}.metadata"))
            builder.addStray(name, "it is of a save without collectives, and .metadata of another");
    }

    std::vector<ChunksOfFile> byFile(builder.layout.files.size());
    for (Entry& entry : entries)
        for (std::vector<Chunk>* chunks : {&entry.chunks, &entry.copies})
            for (Chunk& chunk : *chunks)
                byFile[chunk.file].emplace_back(&entry, &chunk);
    builder.task.begin("Reading headers", std::ssize(byFile));
    PickleCache cache;
    forEachFile(builder.layout, std::ssize(byFile), [&](Index index) {
        const auto file = static_cast<FileId>(index);
        if (!byFile[file].empty())
            builder.parse(file, [&](const ByteSource& source) {
                readChunks(builder.layout.files[file], source, byFile[file], cache);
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

std::vector<Replica> replicasOf(const LayoutBuilder& builder, const Entry& entry) {
    std::vector<Replica> replicas(1);
    std::map<Shape, std::pair<std::size_t, std::size_t>> partAndCopies;
    for (const Chunk& chunk : entry.chunks) {
        if (!entry.copies.empty())
            partAndCopies.try_emplace(chunk.box.offset, replicas.front().size(), 0);
        replicas.front().push_back({boxSlice(chunk.box), placementOf(builder, chunk)});
    }
    for (const Chunk& copy : entry.copies) {
        auto& [part, copies] = partAndCopies.at(copy.box.offset);
        if (++copies == replicas.size())
            replicas.push_back(Replica(replicas.front()));
        replicas[copies][part] = {boxSlice(copy.box), placementOf(builder, copy)};
    }
    return replicas;
}

std::string flavourOf(const LayoutBuilder& builder, const std::vector<Entry>& entries, const Details& details) {
    const auto isCutTwice = [](const Entry& entry) {
        std::set<std::size_t> axes;
        for (const Chunk& chunk : entry.chunks)
            for (std::size_t axis = 0; axis < entry.shape.size(); ++axis)
                if (chunk.box.offset[axis] > 0)
                    axes.insert(axis);
        return axes.size() > 1;
    };
    const auto isRankMetadata = [](const File& file) { return file.name.ends_with("__0.metadata"); };
    std::vector<std::string> parts;
    for (const auto& [applies, text] :
         {std::pair(details.model.empty() && builder.layout.state.other["train_state"].find("step"), "torchtitan"),
          std::pair(std::ranges::any_of(entries, isCutTwice), "cut along two axes"),
          std::pair(std::ranges::any_of(builder.layout.files, isRankMetadata), "saved without collectives"),
          std::pair(details.optimizers.front().isFlat, "flattened optimizer state")})
        if (applies)
            parts.emplace_back(text);
    if (details.optimizers.size() > 1)
        parts.push_back(counted(std::ssize(details.optimizers), "optimizer"));
    return join(parts, ", ");
}

} // namespace shardscope::dcp
