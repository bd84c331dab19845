#pragma once

#include <string_view>

namespace shardscope {

/// Windows editors put one before the text that they save.
constexpr std::string_view withoutByteOrderMark(std::string_view text) {
    constexpr std::string_view mark = "\xEF\xBB\xBF";
    return text.substr(text.starts_with(mark) ? mark.size() : 0);
}

} // namespace shardscope
