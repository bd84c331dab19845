#pragma once

#include "engine/layout/tensor_reader.h"

#include <map>

namespace shardscope {

/// Serves one thread's small reads from a window on each record. ZeRO-3 on many ranks cuts small tensors into crumbs
/// that lie side by side, and each would cost a system call and a turn at the checksum audit's lock.
class ReadAhead {
public:
    static constexpr Index windowBytes = 4 << 10;
    /// Further records are read directly.
    static constexpr std::size_t mostWindows = 1024;

    explicit ReadAhead(SourceFiles& files) : m_files(files) {}
    /// Works like SourceFiles::read().
    void read(FileId file, std::int32_t record, Index offset, std::span<std::byte> into);

private:
    struct Window {
        Index begin = 0;
        std::vector<std::byte> bytes;
    };

    SourceFiles& m_files;
    std::map<std::pair<FileId, std::int32_t>, Window> m_windows;
};

} // namespace shardscope
