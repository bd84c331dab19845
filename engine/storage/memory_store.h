#pragma once

#include "engine/storage/store.h"

#include <map>
#include <mutex>

namespace shardscope {

/// Files in this process's memory. A training rank saves by converting its tensors from here. As in an object store, a
/// folder exists only while it holds a file.
class MemoryStore : public Store, public std::enable_shared_from_this<MemoryStore> {
public:
    Location root() { return {shared_from_this(), "/"}; }
    /// Makes a file of bytes that the caller keeps alive and unchanged.
    Location lend(std::string_view name, std::span<const std::byte> bytes);

    std::string prefix() const override { return "memory:/"; }
    EntryKind kindOf(const Location& location) const override;
    std::vector<FolderEntry> list(const Location& folder) const override;
    FileStamp stampOf(const Location& location) const override;
    std::unique_ptr<Input> open(const Location& file) const override;
    void requireSource(const Location& location) const override;
    std::vector<Finding> obstaclesAt(const Location& destination, Index bytes, bool replace) const override;
    std::unique_ptr<Output> beginOutput(const Location& destination, const OutputOptions& options) override;
    std::unique_ptr<OutputStream> create(const Location& file, Index size) override;
    std::unique_ptr<OutputStream> reopen(const Location& file, Index size) override;

private:
    struct Object {
        std::span<const std::byte> bytes;
        /// It is null if the bytes are lent.
        std::shared_ptr<std::vector<std::byte>> owned;
        FileStamp stamp;
    };
    class Reader;
    class Writer;
    class Draft;

    void put(const std::string& key, Object object);
    Object objectAt(const Location& file) const;

    mutable std::recursive_mutex m_mutex;
    std::map<std::string, Object> m_objects;
    Index m_versions = 0;
};

/// Makes a file in a store of its own, which lives as long as the location.
Location fileInMemory(std::string_view name, const std::string& content);

} // namespace shardscope
