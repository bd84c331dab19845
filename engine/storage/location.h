#pragma once

// A Location says where bytes are. Formats and analyses use only this, so they work on any store.

#include "engine/support/file.h"
#include "engine/support/json.h"

#include <memory>
#include <vector>

namespace shardscope {

class Input;
class Store;

enum class EntryKind : std::uint8_t { Missing, File, Folder, Other };

struct FolderEntry {
    std::string name;
    /// A link to a folder counts as one.
    bool isFolder = false;
    bool isLink = false;
};

/// A file or folder in a store. Its key is a list of names, joined with slashes.
class Location {
public:
    Location() = default;
    /// These take a local path, or a URL such as s3://bucket/prefix.
    template <std::convertible_to<fs::path> Path>
    Location(const Path& path) : Location(std::string(fs::path(path).native())) {}
    Location(std::string path);
    Location(std::shared_ptr<Store> store, std::string key) : m_store(std::move(store)), m_key(std::move(key)) {}

    Store& store() const;
    const std::string& key() const { return m_key; }
    /// This is how messages and replies show it.
    std::string string() const;
    /// Each request to a distant store takes long, so many should be under way at once.
    bool isDistant() const;
    /// Refuses a location that is not on a file system, for work that other programs do on it.
    fs::path localPath() const;

    // These touch nothing.
    bool empty() const { return m_key.empty(); }
    std::string name() const;
    Location parent() const;
    /// An empty name gives the location itself.
    Location operator/(std::string_view name) const;
    /// A location is within itself.
    bool isWithin(const Location& folder) const;
    auto operator<=>(const Location&) const = default;

    EntryKind kind() const;
    bool exists() const { return kind() != EntryKind::Missing; }
    bool isFile() const { return kind() == EntryKind::File; }
    bool isFolder() const { return kind() == EntryKind::Folder; }
    /// The entries come in no order.
    std::vector<FolderEntry> list() const;
    /// A folder that is missing or unreadable has no entries.
    std::vector<FolderEntry> listIfReadable() const;
    FileStamp stamp() const;
    /// Gives the one spelling of this place. A last name that is a link to no folder is kept.
    Location resolved() const;

    std::unique_ptr<Input> open() const;
    /// These refuse a file larger than `limit`. Text is decoded as by decodeText().
    std::string readBytes(Index limit = defaultFileLimit) const;
    std::string readText(Index limit = defaultFileLimit) const;
    Json readJson(Index limit = defaultFileLimit) const;

private:
    /// It is null for local files, which spares them a reference count.
    std::shared_ptr<Store> m_store;
    std::string m_key;
};

struct ByteRange {
    Index offset = 0;
    Index bytes = 0;

    Index end() const { return offset + bytes; }
};

/// One version of a file, open to read. Threads can share it.
class Input {
public:
    explicit Input(Location location) : m_location(std::move(location)) {}
    virtual ~Input() = default;

    const Location& location() const { return m_location; }
    virtual FileStamp stamp() const = 0;
    /// Fills all of `into`, or throws.
    virtual void read(Index offset, std::span<std::byte> into) const = 0;
    std::string readString(Index offset, Index bytes) const;
    /// Hints at small reads to come, in ascending order, which a distant store fetches together.
    virtual void willRead(std::span<const ByteRange>) const {}

private:
    Location m_location;
};

} // namespace shardscope
