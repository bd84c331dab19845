#pragma once

#include "engine/storage/location.h"

#include <bit>
#include <cstring>

namespace shardscope {

static_assert(std::endian::native == std::endian::little, "the containers are read and written as little-endian");

/// Bytes to parse: a range of a file, or memory. It does not own them.
class ByteSource {
public:
    explicit ByteSource(std::string_view memory) : m_memory(memory), m_size(std::ssize(memory)) {}
    explicit ByteSource(const Input& file) : ByteSource(file, 0, file.stamp().size) {}
    ByteSource(const Input& file, Index base, Index size) : m_file(&file), m_base(base), m_size(size) {}

    /// Returns where the range starts in its file.
    Index base() const { return m_base; }
    Index size() const { return m_size; }
    Location location() const { return m_file ? m_file->location() : Location(); }

    std::string read(Index offset, Index bytes) const {
        check(offset, bytes);
        return m_file ? m_file->readString(m_base + offset, bytes) : std::string(m_memory.substr(offset, bytes));
    }
    ByteSource part(Index offset, Index bytes) const {
        check(offset, bytes);
        return m_file ? ByteSource(*m_file, m_base + offset, bytes) : ByteSource(m_memory.substr(offset, bytes));
    }
    /// Passes on the hint of Input::willRead().
    void willRead(std::vector<ByteRange> ranges) const {
        for (ByteRange& range : ranges)
            range = {m_base + range.offset, std::min(range.bytes, m_size - range.offset)};
        if (m_file)
            m_file->willRead(ranges);
    }
    /// Returns fewer bytes if the range ends first.
    std::string readUpTo(Index offset, Index bytes) const { return read(offset, std::min(bytes, m_size - offset)); }

private:
    void check(Index offset, Index bytes) const {
        if (offset < 0 || bytes < 0 || offset > m_size || bytes > m_size - offset)
            refuse("it is cut short: it has {} bytes, and {} more are expected at byte {}", m_size, bytes, offset);
    }

    const Input* m_file = nullptr;
    std::string_view m_memory;
    Index m_base = 0;
    Index m_size = 0;
};

template <class T>
T loadLittle(std::string_view bytes, Index offset) {
    if (offset < 0 || offset > std::ssize(bytes) - static_cast<Index>(sizeof(T)))
        refuse("a header is cut short");
    T value;
    std::memcpy(&value, bytes.data() + offset, sizeof value);
    return value;
}

template <class T>
void appendLittle(std::string& bytes, std::type_identity_t<T> value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

} // namespace shardscope
