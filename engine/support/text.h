#pragma once

#include "engine/support/arithmetic.h"

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardscope {

std::string_view programVersion();

std::string join(const std::vector<std::string>& items, std::string_view separator);
/// Returns a text such as "a, b, c and 12 more".
std::string joinFirst(const std::vector<std::string>& items, std::size_t most = 5);
std::vector<std::string> split(std::string_view text, char separator);
std::string_view trimmed(std::string_view text);
std::string lowerCase(std::string_view text);
/// Accepts nothing but decimal digits.
std::optional<Index> parseIndex(std::string_view text);

/// Puts `layers.2` before `layers.10`.
bool naturalLess(std::string_view a, std::string_view b);

/// Returns a text such as "1.50 GiB".
std::string formatBytes(Index bytes);
/// Returns a text such as "1,234,567".
std::string formatCount(Index count);
/// Returns a text such as "1 file" or "2,000 files".
std::string counted(Index count, std::string_view noun);
/// Parses "512M", "1.5GiB", "5GB" or "1048576". KB, MB, GB and TB are powers of 1000; K and KiB and the like of 1024.
Index parseBytes(std::string_view text);

/// Gives the text of a file in UTF-8 and without a byte-order mark, however a Windows editor or shell has saved it.
std::string decodeText(std::string_view bytes);
/// Bytes that are not UTF-8 become U+FFFD.
std::string validUtf8(std::string_view text);
/// Makes text safe for a terminal: control characters, C1 included, become \xNN. Line breaks stay only if `multiline`.
std::string printable(std::string_view text, bool multiline = false);
/// Quotes one word of a POSIX shell command.
std::string shellQuoted(std::string_view word);

} // namespace shardscope
