#include "engine/storage/memory_store.h"

#include <algorithm>

namespace shardscope {
namespace {

std::string keyPrefixOf(const Location& folder) {
    return folder.key().ends_with('/') ? folder.key() : folder.key() + '/';
}

void requireInside(const Location& file, Index size, Index offset, Index bytes) {
    if (offset < 0 || offset > size - bytes)
        fail("{} ends before byte {}", file.string(), offset + bytes);
}

} // namespace

class MemoryStore::Reader : public Input {
public:
    Reader(const Location& file, Object object) : Input(file), m_object(std::move(object)) {}

    FileStamp stamp() const override { return m_object.stamp; }
    void read(Index offset, std::span<std::byte> into) const override {
        requireInside(location(), m_object.stamp.size, offset, std::ssize(into));
        std::ranges::copy(m_object.bytes.subspan(offset, into.size()), into.begin());
    }

private:
    Object m_object;
};

class MemoryStore::Writer : public OutputStream {
public:
    Writer(Location file, const Object& object) : m_file(std::move(file)), m_bytes(object.owned) {
        if (!m_bytes)
            refuse("{} is only lent, and cannot be written", m_file.string());
    }

    void write(Index offset, std::span<const std::byte> data) override {
        requireInside(m_file, std::ssize(*m_bytes), offset, std::ssize(data));
        std::ranges::copy(data, m_bytes->begin() + offset);
    }
    void close(bool) override {}

private:
    Location m_file;
    std::shared_ptr<std::vector<std::byte>> m_bytes;
};

/// An output is built in a store of its own, and moves into this one under its lock.
class MemoryStore::Draft : public Output {
public:
    Draft(MemoryStore& store, Location destination) : m_store(store), m_destination(std::move(destination)) {}

    Location location() const override { return {m_draft, m_destination.key()}; }

    void commit(const ReplacementRule& replace, bool) override {
        const std::scoped_lock lock(m_store.m_mutex);
        if (m_destination.exists() && !replace)
            refuse("{} appeared while the output was being written", m_destination.string());
        if (m_destination.isFolder() && location().isFile())
            refuse("{} is a folder, and one file would replace it", m_destination.string());
        for (const fs::path& name :
             m_destination.isFolder() ? replace(m_destination, files()).withdrawn : std::vector<fs::path>(1)) {
            const Location old = (m_destination / name.native()).key();
            std::erase_if(m_store.m_objects, [&](const auto& entry) { return Location(entry.first).isWithin(old); });
        }
        for (const auto& [key, object] : m_draft->m_objects)
            m_store.put(key, object);
    }

private:
    std::vector<fs::path> files() const {
        std::vector<fs::path> names;
        for (const auto& [key, object] : m_draft->m_objects)
            names.emplace_back(key.substr(keyPrefixOf(m_destination).size()));
        return names;
    }

    MemoryStore& m_store;
    Location m_destination;
    std::shared_ptr<MemoryStore> m_draft = std::make_shared<MemoryStore>();
};

void MemoryStore::put(const std::string& key, Object object) {
    const std::scoped_lock lock(m_mutex);
    object.stamp = {.size = std::ssize(object.bytes), .modifiedNs = ++m_versions};
    m_objects[key] = std::move(object);
}

MemoryStore::Object MemoryStore::objectAt(const Location& file) const {
    const std::scoped_lock lock(m_mutex);
    const auto found = m_objects.find(file.key());
    if (found == m_objects.end())
        refuse("cannot open {}: no such file", file.string());
    return found->second;
}

Location MemoryStore::lend(std::string_view name, std::span<const std::byte> bytes) {
    Location file = root() / name;
    put(file.key(), {bytes});
    return file;
}

EntryKind MemoryStore::kindOf(const Location& location) const {
    const std::scoped_lock lock(m_mutex);
    if (m_objects.contains(location.key()))
        return EntryKind::File;
    const std::string prefix = keyPrefixOf(location);
    const auto first = m_objects.lower_bound(prefix);
    return first != m_objects.end() && first->first.starts_with(prefix) ? EntryKind::Folder : EntryKind::Missing;
}

std::vector<FolderEntry> MemoryStore::list(const Location& folder) const {
    const std::scoped_lock lock(m_mutex);
    const std::string prefix = keyPrefixOf(folder);
    std::vector<FolderEntry> entries;
    for (auto at = m_objects.lower_bound(prefix); at != m_objects.end() && at->first.starts_with(prefix); ++at) {
        const std::size_t slash = at->first.find('/', prefix.size());
        std::string name = at->first.substr(0, slash).substr(prefix.size());
        if (entries.empty() || entries.back().name != name)
            entries.push_back({std::move(name), slash != std::string::npos});
    }
    if (entries.empty())
        refuse("cannot list {}: no such folder", folder.string());
    return entries;
}

FileStamp MemoryStore::stampOf(const Location& location) const {
    return kindOf(location) == EntryKind::Folder ? FileStamp() : objectAt(location).stamp;
}

std::unique_ptr<Input> MemoryStore::open(const Location& file) const {
    return std::make_unique<Reader>(file, objectAt(file));
}

void MemoryStore::requireSource(const Location& location) const {
    if (kindOf(location) == EntryKind::Missing)
        refuse("cannot open {}: no such file or folder", location.string());
}

std::vector<Finding> MemoryStore::obstaclesAt(const Location& destination, Index, bool replace) const {
    return !replace && destination.exists() ? std::vector{existingDestination(destination)} : std::vector<Finding>();
}

std::unique_ptr<Output> MemoryStore::beginOutput(const Location& destination, const OutputOptions&) {
    return std::make_unique<Draft>(*this, destination);
}

std::unique_ptr<OutputStream> MemoryStore::create(const Location& file, Index size) {
    const auto bytes = std::make_shared<std::vector<std::byte>>(size);
    put(file.key(), {*bytes, bytes});
    return reopen(file, size);
}

std::unique_ptr<OutputStream> MemoryStore::reopen(const Location& file, Index) {
    return std::make_unique<Writer>(file, objectAt(file));
}

Location fileInMemory(std::string_view name, const std::string& content) {
    const Location file = std::make_shared<MemoryStore>()->root() / name;
    const std::unique_ptr<OutputStream> stream = file.store().create(file, std::ssize(content));
    stream->write(0, std::as_bytes(std::span(content)));
    stream->close(false);
    return file;
}

} // namespace shardscope
