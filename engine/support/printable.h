#pragma once

// What is shown keeps to the lines that we gave it. A message is one line unless it is a MultilineError: a line break
// in any other came with a name, and is escaped where the message is shown.

#include "engine/support/error.h"

#include <vector>

namespace shardscope {

/// what() has the lines joined into one, for findings and logs that quote it.
class MultilineError : public Error {
public:
    MultilineError(Kind kind, std::vector<std::string> lines);
    const std::vector<std::string>& lines() const { return m_lines; }

private:
    std::vector<std::string> m_lines;
};

/// These work like refuse() and fail(), with a heading, indented items, and then any advice.
[[noreturn]] void refuseWithList(std::string heading, const std::vector<std::string>& items, std::string advice = {});
[[noreturn]] void failWithList(std::string heading, const std::vector<std::string>& items, std::string advice = {});
[[noreturn]] void refuseInLines(std::vector<std::string> lines);
[[noreturn]] void failInLines(std::vector<std::string> lines);

/// Keeps the first lines of a long list, and one that counts the others and ends with `where`.
std::vector<std::string> shortened(std::vector<std::string> lines, std::size_t most, std::string_view where = {});

/// An exception that is no Error counts as unreadable input.
int exitStatusOf(const std::exception& error);

/// The result is safe for a terminal or a label. Its only control characters are a MultilineError's line breaks.
std::string printableMessage(const std::exception& error);

/// Escapes, in JSON's way, every character of a JSON text that printable() would escape.
std::string printableJson(std::string_view text);

} // namespace shardscope
