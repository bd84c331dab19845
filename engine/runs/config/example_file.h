#pragma once

#include "engine/support/file.h"

#include <functional>
#include <limits>

namespace shardscope {

SHARDSCOPE_ENUM(DataKind, Text, Examples, Ids);

/// The name decides: `.jsonl` and `.json` hold examples, `.bin` and `.npy` hold token ids, and all else is text.
DataKind dataKindOf(const fs::path& path);

/// One line of training data. It is a text, a completion of a prompt, or a conversation.
struct Example {
    /// The model reads the prompt, and learns only the text after it.
    std::string prompt;
    std::string text;
    Json::Array messages;
    Json tools;
    /// The model learns the assistant's messages from this one on.
    Index firstLearnt = 0;
    SHARDSCOPE_FIELDS(prompt, text, messages, tools, firstLearnt)
};

/// A file with one JSON object on each line. Errors name the file and the line.
class ExampleFile {
public:
    /// Finds the lines that begin within `mostBytes`, and reads them only on demand.
    explicit ExampleFile(const fs::path& path, Index mostBytes = std::numeric_limits<Index>::max());

    Index size() const { return std::ssize(m_lines); }
    Example at(Index index) const;
    /// Returns a text such as "data.jsonl, line 7".
    std::string placeOf(Index index) const;

private:
    struct Line {
        Index offset = 0;
        Index bytes = 0;
        Index number = 0;
    };

    FileHandle m_file;
    std::vector<Line> m_lines;
};

/// Calls `take` with each line and its offset, without a byte-order mark or the line's end, while it returns true.
void forEachLine(const FileHandle& file, const std::function<bool(std::string_view line, Index offset)>& take);

} // namespace shardscope
