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

/// Like refuse() and fail(), with a heading, indented items, and then advice unless it is empty.
[[noreturn]] void refuseWithList(std::string heading, const std::vector<std::string>& items, std::string advice = {});
[[noreturn]] void failWithList(std::string heading, const std::vector<std::string>& items, std::string advice = {});
[[noreturn]] void refuseInLines(std::vector<std::string> lines);
[[noreturn]] void failInLines(std::vector<std::string> lines);

/// For a terminal or a label: the only control characters left are the line breaks of a MultilineError.
std::string printableMessage(const std::exception& error);

/// JSON text in which every character that printable() would escape is escaped in JSON's way.
std::string printableJson(std::string_view text);

} // namespace shardscope
