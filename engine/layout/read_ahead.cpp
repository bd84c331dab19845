#include "engine/layout/read_ahead.h"

namespace shardscope {

Index ReadAhead::windowBytesOf(const Layout& layout) {
    return std::clamp<Index>((4 << 20) / (std::ssize(layout.files) + 1) / 64 * 64, 256, largestWindow);
}

void ReadAhead::read(FileId file, std::int32_t record, Index offset, std::span<std::byte> into) {
    const Index size = std::ssize(into);
    if (size > m_windowBytes / 2 || record < 0 || offset < 0)
        return m_files.read(file, record, offset, into);
    std::vector<Window>& windows = m_windows[file];
    auto window = std::ranges::find(windows, record, &Window::record);
    if (window == windows.end() || offset < window->begin ||
        offset + size > window->begin + std::ssize(window->bytes)) {
        const Index ahead = std::min(m_windowBytes, m_files.layout().files[file].records[record].bytes - offset);
        if (ahead <= size)
            return m_files.read(file, record, offset, into);
        Window fresh{record, offset, std::vector<std::byte>(ahead)};
        m_files.read(file, record, offset, fresh.bytes);
        if (window != windows.end() || windows.size() == windowsPerFile)
            windows.erase(window != windows.end() ? window : windows.begin());
        window = windows.insert(windows.end(), std::move(fresh));
    }
    std::copy_n(window->bytes.begin() + (offset - window->begin), size, into.begin());
}

} // namespace shardscope
