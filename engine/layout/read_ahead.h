#pragma once

#include "engine/layout/tensor_reader.h"

#include <unordered_map>

namespace shardscope {

/// Serves one thread's small reads from a window on each record. ZeRO-3 on many ranks cuts small tensors into crumbs
/// that lie side by side, and each would cost a system call and a turn at the checksum audit's lock.
class ReadAhead {
public:
    static constexpr Index largestWindow = 4 << 10;
    /// A file has a window on each of the few records that are read in turn: the roles of the optimizer's groups.
    static constexpr std::size_t windowsPerFile = 8;

    explicit ReadAhead(SourceFiles& files) : m_files(files), m_windowBytes(windowBytesOf(files.layout())) {}
    /// The windows shrink as the files become more.
    static Index windowBytesOf(const Layout& layout);
    /// Works like SourceFiles::read().
    void read(FileId file, std::int32_t record, Index offset, std::span<std::byte> into);

private:
    struct Window {
        std::int32_t record = 0;
        Index begin = 0;
        std::vector<std::byte> bytes;
    };

    SourceFiles& m_files;
    Index m_windowBytes;
    std::unordered_map<FileId, std::vector<Window>> m_windows;
};

} // namespace shardscope
