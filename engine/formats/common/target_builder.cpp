#include "engine/formats/common/target_builder.h"

#include "engine/containers/crc32.h"
#include "engine/containers/pickle.h"
#include "engine/containers/zip.h"
#include "engine/models/split_rules.h"
#include "engine/support/memory.h"
#include "engine/support/text.h"

namespace shardscope {

FileId TargetBuilder::addFile(std::string name, int rank) {
    target.layout.files.push_back({.name = std::move(name), .rank = rank});
    target.images.emplace_back();
    return static_cast<FileId>(target.layout.files.size() - 1);
}

FileId TargetBuilder::addTwin(FileId file, std::string name, int rank) {
    const FileId twin = addFile(std::move(name), rank);
    target.layout.files[twin].stamp = target.layout.files[file].stamp;
    target.layout.files[twin].records = target.layout.files[file].records;
    target.images[twin] = target.images[file];
    return twin;
}

TargetBuilder::Slot TargetBuilder::addSlot(FileId file, DType dtype, Index elements, Record::Slack slack) {
    std::vector<Record>& records = target.layout.files[file].records;
    const auto record = static_cast<std::int32_t>(records.size());
    records.push_back({.bytes = bytesOf(dtype, elements), .slack = slack});
    return {std::make_shared<py::Storage>(py::Storage{.dtype = dtype, .bytes = records.back().bytes, .record = record}),
            {file, record}};
}

void TargetBuilder::addPart(const Tensor& tensor, std::string_view role, DType dtype, std::size_t replica, Part part) {
    std::vector<Tensor>& tensors = target.layout.tensors;
    const auto [index, isNew] = m_indices.try_emplace(&tensor, tensors.size());
    if (isNew)
        tensors.push_back({.name = tensor.name, .kind = tensor.kind, .shape = tensor.shape, .aliases = tensor.aliases});
    Content& content = tensors[index->second].content(role, dtype);
    content.replicas.resize(std::max(content.replicas.size(), replica + 1));
    content.replicas[replica].push_back(std::move(part));
}

py::Value TargetBuilder::addFull(FileId file, const Tensor& tensor, std::string_view role, DType dtype,
                                 std::size_t replica) {
    const Index count = elementsOf(tensor.shape);
    const Slot slot = addSlot(file, dtype, count);
    addPart(tensor, role, dtype, replica, {fullSlice(tensor.shape), Placement::single(count, slot.address)});
    return slot.view(tensor.shape);
}

Index TargetBuilder::append(FileId file, std::string bytes) {
    Index& size = target.layout.files[file].stamp.size;
    const Index offset = std::exchange(size, checkedAdd(size, std::ssize(bytes)));
    target.images[file].literals.push_back({offset, std::make_shared<const std::string>(std::move(bytes))});
    return offset;
}

void TargetBuilder::appendBytes(FileId file, std::string bytes) {
    append(file, std::move(bytes));
}

Range TargetBuilder::appendArchive(FileId id, const py::Value& root) {
    std::vector<std::shared_ptr<py::Storage>> storages;
    const std::string pickle = py::writePickle(root, [&](const std::shared_ptr<py::Storage>& storage) {
        storages.push_back(storage);
        return std::to_string(storages.size() - 1);
    });
    File& file = target.layout.files[id];
    FileImage& image = target.images[id];
    const Index base = file.stamp.size;
    std::vector<zip::Entry> entries;
    std::vector<std::pair<std::size_t, std::int32_t>> streamed;
    std::string pending;
    const auto addHeader = [&](const std::string& name, Index bytes, std::uint32_t crc) {
        entries.push_back({"archive/" + name, false, crc, bytes, file.stamp.size + std::ssize(pending) - base});
        pending += zip::localHeader(entries.back(), base);
    };
    const auto addKnown = [&](const std::string& name, std::string_view content) {
        addHeader(name, std::ssize(content), crc32Of(std::as_bytes(std::span(content))));
        pending += content;
    };
    addKnown("data.pkl", pickle);
    addKnown("byteorder", "little");
    for (std::size_t key = 0; key < storages.size(); ++key) {
        const py::Storage& storage = *storages[key];
        const std::string name = fmt::format("data/{}", key);
        if (storage.file)
            m_copiedStorages.emplace(*storage.file, storage.offset);
        if (storage.literal || storage.bytes == 0) {
            addKnown(name, storage.literal.value_or(""));
            continue;
        }
        const std::int32_t record =
            storage.file ? addSlot(id, DType::U8, storage.bytes).address.record : storage.record;
        if (storage.file)
            image.copies.push_back({record, storages[key]});
        addHeader(name, storage.bytes, 0);
        append(id, std::exchange(pending, {}));
        image.crcFields.push_back({record, base + entries.back().headerOffset + zip::localCrcOffset});
        streamed.emplace_back(entries.size() - 1, record);
        file.records[record].offset = std::exchange(file.stamp.size, checkedAdd(file.stamp.size, storage.bytes));
    }
    addKnown("version", "3\n");
    const Index directoryOffset = file.stamp.size + std::ssize(pending);
    const zip::Directory directory = zip::centralDirectory(entries, directoryOffset - base);
    for (const auto& [entry, record] : streamed)
        image.crcFields.push_back({record, directoryOffset + directory.crcOffsets[entry]});
    append(id, pending + directory.bytes);
    return {base, file.stamp.size};
}

std::pair<Address, Range> TargetBuilder::appendLoneTensor(FileId id, DType dtype, const Shape& shape) {
    const Slot slot = addSlot(id, dtype, elementsOf(shape));
    File& file = target.layout.files[id];
    FileImage& image = target.images[id];
    const Index base = file.stamp.size;
    LoneArchive& archive = m_loneArchives[{dtype, shape, base % 64}];
    if (archive.bytes == 0) {
        const std::size_t literals = image.literals.size();
        const std::size_t fields = image.crcFields.size();
        archive.bytes = appendArchive(id, slot.view(shape)).size();
        archive.dataOffset = file.records[slot.address.record].offset - base;
        for (const FileImage::Literal& literal : std::span(image.literals).subspan(literals))
            archive.literals.push_back({literal.offset - base, literal.bytes});
        for (const FileImage::CrcField& field : std::span(image.crcFields).subspan(fields))
            archive.crcFields.push_back(field.offset - base);
    } else {
        file.stamp.size = checkedAdd(base, archive.bytes);
        file.records[slot.address.record].offset = slot.storage->bytes == 0 ? 0 : base + archive.dataOffset;
        for (const FileImage::Literal& literal : archive.literals)
            image.literals.push_back({base + literal.offset, literal.bytes});
        for (const Index offset : archive.crcFields)
            image.crcFields.push_back({slot.address.record, base + offset});
    }
    return {slot.address, {base, file.stamp.size}};
}

void TargetBuilder::expectPieces(int ranks, const PieceCost& cost) const {
    constexpr Index forWriting = 256 << 20;
    Index pieces = 0;
    for (const Tensor& tensor : source.tensors)
        pieces +=
            (1 + (cost.withMoments ? std::ranges::count_if(tensor.contents, role::isMoment, &Content::role) : 0)) *
            (cost.withEmpty ? ranks : std::min<Index>(ranks, tensor.shape.empty() ? 1 : tensor.shape.front()));
    requireMemory(
        memoryUse().resident + pieces * cost.bytes, reshape.write.memory, forWriting,
        fmt::format("The format describes each of {} pieces, and fewer ranks have fewer", formatCount(pieces)));
}

void TargetBuilder::appendSafetensors(FileId id, const std::vector<SafetensorsEntry>& entries,
                                      const Metadata& metadata) {
    append(id, safetensorsHeader(entries, metadata));
    File& file = target.layout.files[id];
    for (const SafetensorsEntry& entry : entries) {
        file.records.push_back({file.stamp.size, bytesOf(entry.dtype, elementsOf(entry.shape))});
        file.stamp.size = checkedAdd(file.stamp.size, file.records.back().bytes);
    }
}

void TargetBuilder::addCopy(std::string name, const Location& path) {
    const FileId file = addFile(std::move(name));
    const Slot slot = addSlot(file, DType::U8, path.stamp().size, Record::Slack::Header);
    slot.storage->file = std::make_shared<const Location>(path);
    target.layout.files[file].stamp.size = slot.storage->bytes;
    target.images[file].copies.push_back({slot.address.record, slot.storage});
    m_copied.insert(path);
}

void TargetBuilder::addCheckedCopy(const File& original) {
    const FileId file = addFile(original.name);
    const auto path = std::make_shared<const Location>(original.location);
    Index& size = target.layout.files[file].stamp.size;
    const auto copyUpTo = [&](Index end, std::optional<std::uint32_t> crc) {
        if (end <= size)
            return;
        const Slot slot = addSlot(file, DType::U8, end - size, Record::Slack::Header);
        slot.storage->file = path;
        slot.storage->crc = crc;
        target.layout.files[file].records.back().offset = slot.storage->offset = std::exchange(size, end);
        target.images[file].copies.push_back({slot.address.record, slot.storage});
    };
    std::vector<Record> records = original.records;
    std::ranges::sort(records, {}, &Record::offset);
    for (const Record& record : records) {
        if (record.crc && record.offset >= size) {
            copyUpTo(record.offset, std::nullopt);
            copyUpTo(record.offset + record.bytes, record.crc);
        }
    }
    copyUpTo(original.stamp.size, std::nullopt);
    m_copied.insert(original.location);
}

void TargetBuilder::addRewritten(std::string name, const Location& path, std::string content) {
    appendBytes(addFile(std::move(name)), std::move(content));
    m_copied.insert(path);
}

bool TargetBuilder::copies(const Location& path) const {
    // Names such as "a.json" sort between "a" and "a/b".
    for (auto at = m_copied.lower_bound(path); at != m_copied.end() && at->key().starts_with(path.key()); ++at)
        if (at->isWithin(path))
            return true;
    return false;
}

void TargetBuilder::warn(std::string message) {
    if (std::ranges::find(target.warnings, message) == target.warnings.end())
        target.warnings.push_back(std::move(message));
}

void TargetBuilder::requireFullTensors() const {
    if (std::ranges::any_of(source.tensors, [](const Tensor& tensor) {
            return tensor.split && tensor.split->kind == SplitKind::Unknown;
        }))
        refuseMissingRules(source, source.rules);
}

std::string archiveOf(const py::Value& root) {
    const Layout noSource;
    const ReshapeRequest reshape;
    const MergeRequest merge;
    TargetBuilder builder(noSource, reshape, merge);
    builder.appendArchive(builder.addFile({}), root);
    if (!builder.target.images.front().copies.empty())
        refuse("a trainer's file of settings holds a tensor, and cannot be edited");
    return *builder.target.images.front().literals.front().bytes;
}

} // namespace shardscope
