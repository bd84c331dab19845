#include "engine/layout/read_ahead.h"

namespace shardscope {

void ReadAhead::read(FileId file, std::int32_t record, Index offset, std::span<std::byte> into) {
    const Index size = std::ssize(into);
    const File& stored = m_files.layout().files[file];
    if (size > windowBytes / 2 || record < 0 || offset < 0)
        return m_files.read(file, record, offset, into);
    auto found = m_windows.find({file, record});
    if (found == m_windows.end() || offset < found->second.begin ||
        offset + size > found->second.begin + std::ssize(found->second.bytes)) {
        const Index ahead = std::min(windowBytes, stored.records[record].bytes - offset);
        if (ahead <= size || (found == m_windows.end() && m_windows.size() == mostWindows))
            return m_files.read(file, record, offset, into);
        Window window{offset, std::vector<std::byte>(ahead)};
        m_files.read(file, record, offset, window.bytes);
        found = m_windows.insert_or_assign({file, record}, std::move(window)).first;
    }
    std::copy_n(found->second.bytes.begin() + (offset - found->second.begin), size, into.begin());
}

} // namespace shardscope
