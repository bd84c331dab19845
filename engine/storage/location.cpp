#include "engine/storage/store.h"
#include "engine/support/text.h"

namespace shardscope {

Location::Location(std::string path) : m_key(std::move(path)) {
    if (!isObjectUrl(m_key))
        return;
    m_store = objectStore();
    m_key.erase(0, objectScheme.size());
    m_key.erase(m_key.find_last_not_of('/') + 1);
}

bool Location::isDistant() const {
    return store().isDistant();
}

Store& Location::store() const {
    return m_store ? *m_store : localStore();
}

std::string Location::string() const {
    return m_store ? m_store->prefix() + m_key : m_key;
}

fs::path Location::localPath() const {
    if (m_store)
        refuse("{} is not on a file system", string());
    return m_key;
}

std::string Location::name() const {
    return m_key.substr(m_key.rfind('/') + 1);
}

Location Location::parent() const {
    const std::size_t slash = m_key.rfind('/');
    // A bucket is a root. What a reader looks for beside it would be someone else's bucket.
    if (slash == std::string::npos && isDistant())
        return *this;
    return {m_store, slash == std::string::npos ? std::string() : m_key.substr(0, std::max<std::size_t>(slash, 1))};
}

Location Location::operator/(std::string_view name) const {
    const bool needsSlash = !name.empty() && !m_key.empty() && !m_key.ends_with('/');
    return {m_store, std::string(m_key).append(needsSlash ? "/" : "").append(name)};
}

bool Location::isWithin(const Location& folder) const {
    return m_store == folder.m_store && m_key.starts_with(folder.m_key) &&
           (m_key.size() == folder.m_key.size() || folder.empty() || folder.m_key.ends_with('/') ||
            m_key[folder.m_key.size()] == '/');
}

EntryKind Location::kind() const {
    return store().kindOf(*this);
}

std::vector<FolderEntry> Location::list() const {
    return store().list(*this);
}

std::vector<FolderEntry> Location::listIfReadable() const try { return list(); } catch (const Error&) {
    return {};
}

FileStamp Location::stamp() const {
    return store().stampOf(*this);
}

Location Location::resolved() const {
    return store().resolve(*this);
}

std::unique_ptr<Input> Location::open() const {
    return store().open(*this);
}

std::string Location::readBytes(Index limit) const {
    const std::unique_ptr<Input> input = open();
    return input->readString(0, sizeWithin(limit, input->stamp().size, string()));
}

std::string Location::readText(Index limit) const {
    return decodeText(readBytes(limit));
}

Json Location::readJson(Index limit) const {
    return parseJson(readText(limit), string());
}

std::string Input::readString(Index offset, Index bytes) const {
    std::string data(static_cast<std::size_t>(bytes), '\0');
    read(offset, std::as_writable_bytes(std::span(data)));
    return data;
}

} // namespace shardscope
