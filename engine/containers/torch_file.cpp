#include "engine/containers/torch_file.h"

#include "engine/containers/crc32.h"
#include "engine/containers/pickle.h"
#include "engine/containers/zip.h"
#include "engine/support/text.h"

#include <unordered_map>

namespace shardscope {
namespace {

using namespace std::string_view_literals;

constexpr auto legacyMagic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"sv;
constexpr auto legacyMagicAsText = "L119547037146038801333356L"sv;

/// Recognises storages and tensors as the parser meets them.
class TensorRecogniser {
public:
    explicit TensorRecogniser(const ByteSource& source) : m_file(std::make_shared<const Location>(source.location())) {}

    py::Value parse(std::string_view& bytes) {
        m_storages.clear();
        return py::parsePickle(bytes, {[this](const py::Value& id) { return storageOf(id); }, recognise});
    }

    const std::unordered_map<std::string, std::shared_ptr<py::Storage>>& storages() const { return m_storages; }

private:
    static DType elementOfStorage(const std::string& type) {
        const std::string_view name = std::string_view(type).substr(type.find('\n') + 1);
        return dtypeNamed(name).value_or(name == "QInt32Storage" ? DType::I32 : DType::U8);
    }

    py::Value storageOf(const py::Value& id) {
        const py::List& fields = id.elements();
        if (fields.size() > 1 && fields[0].string() == "module")
            return fields[1];
        if (fields.size() < 5 || fields[0].string() != "storage" || fields[1].kind() != py::Kind::Global ||
            fields[4].integer() < 0)
            refuse("it refers to a storage in an unknown way");
        if (fields.size() > 5 && !fields[5].isNone())
            refuse("it holds a view of a storage, as PyTorch wrote them before 0.4");
        const std::string& type = fields[1].node()->text;
        const DType dtype = elementOfStorage(type);
        const Index bytes = bytesOf(dtype, fields[4].integer());
        std::shared_ptr<py::Storage>& storage = m_storages[fields[2].string()];
        if (!storage)
            storage = std::make_shared<py::Storage>(
                py::Storage{.key = fields[2].string(), .dtype = dtype, .bytes = bytes, .file = m_file});
        if (storage->bytes != bytes)
            refuse("it gives storage {} two sizes", storage->key);
        py::Value reference = py::makeNode(py::Kind::Storage, type);
        reference.node()->call->tensor = py::TensorView{storage, dtype};
        return reference;
    }

    static void checkBounds(const py::TensorView& view) {
        if (view.strides.size() != view.shape.size() || view.offset < 0 ||
            std::ranges::any_of(view.strides, [](Index s) { return s < 0; }))
            refuse("a tensor of shape {} has strides {}", formatShape(view.shape), formatShape(view.strides));
        if (bytesOf(view.dtype, elementsOf(view.shape)) == 0)
            return;
        Index end = checkedAdd(view.offset, 1);
        for (std::size_t axis = 0; axis < view.shape.size(); ++axis)
            end = checkedAdd(end, checkedMultiply(view.shape[axis] - 1, view.strides[axis]));
        if (bytesOf(view.dtype, end) > view.storage->bytes)
            refuse("a tensor of shape {} needs {} bytes of a storage that has {}", formatShape(view.shape),
                   bytesOf(view.dtype, end), view.storage->bytes);
    }

    /// Returns nothing for tensors that are not plain views, such as sparse, quantized and lazily negated ones.
    static std::optional<py::TensorView> viewOf(const py::Value& function, const py::List& arguments) {
        if (function.kind() != py::Kind::Global || !function.node()->text.starts_with("torch") || arguments.empty())
            return std::nullopt;
        const std::string_view name =
            std::string_view(function.node()->text).substr(function.node()->text.find('\n') + 1);
        if (name.starts_with("_rebuild_parameter") && arguments[0].isTensor())
            return arguments[0].tensor();
        if (name.starts_with("_rebuild_from_type") && arguments.size() > 2 && arguments[2].kind() == py::Kind::Tuple &&
            arguments[0].className().starts_with("torch._utils."))
            return viewOf(arguments[0], arguments[2].elements());
        const bool typed = name == "_rebuild_tensor_v2" || name == "_rebuild_tensor";
        const std::size_t flagsAt = typed ? 6 : 7;
        if (!(typed || name == "_rebuild_tensor_v3") || arguments.size() < (typed ? 4 : 7) ||
            arguments[0].kind() != py::Kind::Storage || (arguments.size() > flagsAt && arguments[flagsAt].truth()))
            return std::nullopt;
        py::TensorView view = *arguments[0].node()->call->tensor;
        const std::string type = typed ? "" : arguments[6].className();
        const std::optional<DType> dtype = typed ? view.dtype : dtypeNamed(type.substr(type.find('.') + 1));
        if (!dtype || bitsOf(*dtype) % 8 != 0)
            return std::nullopt;
        view = {view.storage, *dtype, arguments[1].integer(), arguments[2].shape(), arguments[3].shape()};
        checkBounds(view);
        return view;
    }

    static void recognise(py::Node& object) {
        object.call->tensor = viewOf(object.call->callable, object.call->arguments.elements());
        if (object.call->tensor)
            object.kind = py::Kind::Tensor;
    }

    std::shared_ptr<const Location> m_file;
    std::unordered_map<std::string, std::shared_ptr<py::Storage>> m_storages;
};

void refuseLargePickle(Index bytes) {
    if (bytes > py::maxPickleBytes)
        refuse("its pickle is over the limit of {}", formatBytes(py::maxPickleBytes));
}

bool matchesCrc(std::string_view bytes, std::optional<std::uint32_t> crc) {
    return !crc || crc32Of(std::as_bytes(std::span(bytes))) == *crc;
}

class ZipReader {
public:
    explicit ZipReader(const ByteSource& source) : m_source(source) {
        const std::vector<zip::Entry> entries = zip::readDirectory(source);
        for (const zip::Entry& entry : entries)
            if (entry.compressed && entry.bytes > 0)
                refuse("its entry {} is compressed, which torch.save never does; load and save it with PyTorch first",
                       nameOf(entry));
        std::vector<zip::EntryStart> starts = zip::locate(source, entries);
        m_entries.reserve(entries.size());
        for (std::size_t index = 0; index < entries.size(); ++index)
            add(entries[index], std::move(starts[index]));
    }

    TorchFile read(PickleCache* cache) {
        if (m_entries.contains("byteorder") && content("byteorder") != "little")
            refuse("it was saved on a big-endian machine");
        if (m_entries.contains("constants.pkl"))
            refuse("it is a TorchScript program, not a checkpoint");
        const auto parse = [&](std::string_view pickle) {
            TensorRecogniser recogniser(m_source);
            py::Value root = recogniser.parse(pickle);
            for (const auto& [key, storage] : recogniser.storages())
                place(*storage);
            return root;
        };
        const py::Value root =
            cache ? cache->obtain(content("data.pkl"), std::move(m_contents), parse) : parse(content("data.pkl"));
        return {root, std::move(m_records)};
    }

private:
    struct Located {
        std::int32_t record = -1;
        std::optional<std::string> content;
    };

    /// Strips the archive's folder.
    static std::string nameOf(const zip::Entry& entry) { return entry.name.substr(entry.name.find('/') + 1); }

    void add(const zip::Entry& entry, zip::EntryStart start) {
        std::string name = nameOf(entry);
        m_contents.append(name).append(reinterpret_cast<const char*>(&entry.bytes), sizeof entry.bytes);
        Located located;
        if (entry.bytes > 0) {
            if (start.content && entry.bytes <= 8)
                m_contents += *start.content;
            located = {static_cast<std::int32_t>(m_records.size()), std::move(start.content)};
            m_records.push_back({m_source.base() + start.dataOffset, entry.bytes,
                                 entry.crc != 0 ? std::optional(entry.crc) : std::nullopt,
                                 name.starts_with("data/") ? Record::Slack::Unused : Record::Slack::Header});
        }
        if (!m_entries.emplace(std::move(name), std::move(located)).second)
            refuse("it has two entries named {}", entry.name);
    }

    const Located& find(const std::string& name) const {
        const auto found = m_entries.find(name);
        if (found == m_entries.end())
            refuse("its zip entry {} is missing", name);
        return found->second;
    }

    std::string content(const std::string& name) const {
        const Located& located = find(name);
        if (located.record < 0)
            return {};
        const Record& record = m_records[located.record];
        refuseLargePickle(record.bytes);
        std::string bytes =
            located.content ? *located.content : m_source.read(record.offset - m_source.base(), record.bytes);
        if (!matchesCrc(bytes, record.crc))
            refuse("its entry {} does not match its CRC", name);
        return bytes;
    }

    void place(py::Storage& storage) const {
        const Located& located = find("data/" + storage.key);
        const Record record = located.record < 0 ? Record() : m_records[located.record];
        if (record.bytes != storage.bytes)
            refuse("its storage {} has {} bytes where {} are expected", storage.key, record.bytes, storage.bytes);
        storage.record = located.record;
        storage.offset = record.offset;
        storage.crc = record.crc;
        if (located.content && matchesCrc(*located.content, record.crc))
            storage.literal = located.content;
    }

    const ByteSource& m_source;
    std::vector<Record> m_records;
    std::unordered_map<std::string, Located> m_entries;
    std::string m_contents;
};

/// `head` is the start of the file, and holds five pickles: magic, version, system, the object and its storages' keys.
TorchFile readLegacy(const ByteSource& source, std::string_view head) {
    std::string_view rest = head;
    py::parsePickle(rest);
    py::parsePickle(rest);
    if (!py::parsePickle(rest).at("little_endian").truth())
        refuse("it was saved on a big-endian machine");
    TensorRecogniser recogniser(source);
    TorchFile file{recogniser.parse(rest)};
    const py::Value keys = py::parsePickle(rest);
    auto unplaced = recogniser.storages();
    Index offset = std::ssize(head) - std::ssize(rest);
    for (const py::Value& key : keys.elements()) {
        const auto found = unplaced.extract(key.string());
        if (!found)
            refuse("it lists the unknown storage {}", key.string());
        py::Storage& storage = *found.mapped();
        if (loadLittle<Index>(source.read(offset, 8), 0) != storage.bytes / bytesOf(storage.dtype, 1))
            refuse("its storage {} has another size than its pickle says", storage.key);
        storage.offset = source.base() + offset + 8;
        offset = checkedAdd(offset + 8, storage.bytes);
        if (offset > source.size())
            refuse("it is cut short: it has {} bytes of at least {}", formatCount(source.size()), formatCount(offset));
        if (storage.bytes <= 8)
            storage.literal = source.read(offset - storage.bytes, storage.bytes);
        if (storage.bytes > 0) {
            storage.record = static_cast<std::int32_t>(file.records.size());
            file.records.push_back({storage.offset, storage.bytes});
        }
    }
    if (!unplaced.empty())
        refuse("its storage {} is missing", unplaced.begin()->first);
    return file;
}

} // namespace

py::Value PickleCache::obtain(std::string pickle, std::string contents,
                              const std::function<py::Value(std::string_view)>& parse) {
    constexpr std::size_t capacity = 16;
    std::unique_lock lock(m_mutex);
    const auto known = std::ranges::find_if(
        m_entries, [&](const auto& entry) { return entry->contents == contents && entry->pickle == pickle; });
    if (known != m_entries.end()) {
        const std::shared_future<py::Value> root = (*known)->root;
        lock.unlock();
        std::string().swap(pickle);
        return root.get();
    }
    std::packaged_task<py::Value(std::string_view)> parsing(parse);
    const auto entry =
        std::make_shared<const Entry>(Entry{std::move(pickle), std::move(contents), parsing.get_future()});
    m_entries.push_front(entry);
    m_entries.resize(std::min(m_entries.size(), capacity));
    lock.unlock();
    m_parsers.acquire();
    parsing(entry->pickle);
    m_parsers.release();
    return entry->root.get();
}

bool startsTorchFile(std::string_view firstBytes) {
    return zip::startsArchive(firstBytes) || firstBytes.starts_with(legacyMagicAsText) ||
           (firstBytes.starts_with('\x80') && firstBytes.substr(0, 32).find(legacyMagic) != std::string_view::npos);
}

TorchFile readTorchFile(const ByteSource& source, PickleCache* cache) {
    // The pickle is at an archive's start and the directory at its end. Whoever reads a part of a file has said so.
    if (constexpr Index usualBytes = 4 << 10; source.base() == 0)
        source.willRead({{0, usualBytes}, {std::max<Index>(source.size() - usualBytes, 0), usualBytes}});
    const std::string start = source.readUpTo(0, 32);
    if (!startsTorchFile(start))
        refuse("it is not a file of torch.save");
    if (zip::startsArchive(start))
        return ZipReader(source).read(cache);
    // The old form does not say where its pickles end.
    for (Index window = 1 << 16;; window *= 4) {
        try {
            return readLegacy(source, source.readUpTo(0, window));
        } catch (const py::TruncatedPickle&) {
            if (window >= source.size())
                throw;
            refuseLargePickle(window * 4);
        }
    }
}

} // namespace shardscope
