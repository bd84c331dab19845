#include "engine/runs/config/example_file.h"

#include "engine/support/text.h"

#include <algorithm>

namespace shardscope {
namespace {

constexpr Index maxLineBytes = Index{256} << 20;

const std::string& textAt(const Json& object, std::string_view key) {
    if (!object[key].isString())
        refuse("\"{}\" must be a text", key);
    return object[key].string();
}

void addMessages(const Json& line, std::string_view key, Json::Array& messages) {
    constexpr std::string_view roles[] = {"system", "developer", "user", "assistant", "tool"};
    if (!line[key].isArray())
        refuse("\"{}\" must be a list of messages", key);
    for (Json message : line[key].array()) {
        const std::string role = lowerCase(trimmed(message["role"].isString() ? message["role"].string() : ""));
        if (std::ranges::count(roles, role) == 0)
            refuse("message {} needs a \"role\" of system, developer, user, assistant or tool", messages.size() + 1);
        if (!message["content"].isString() && !(message["content"].isNull() && message["tool_calls"].isArray()))
            refuse("message {} needs a text as its \"content\"", messages.size() + 1);
        message.set("role", role);
        messages.push_back(std::move(message));
    }
}

Example exampleOf(const Json& line) {
    Example example{.tools = line["tools"]};
    if (!line["messages"].isNull()) {
        addMessages(line, "messages", example.messages);
    } else if (line["completion"].isArray()) {
        addMessages(line, "prompt", example.messages);
        example.firstLearnt = std::ssize(example.messages);
        addMessages(line, "completion", example.messages);
    } else if (!line["completion"].isNull()) {
        return {textAt(line, "prompt"), textAt(line, "completion")};
    } else if (!line["text"].isNull()) {
        return {{}, textAt(line, "text")};
    } else {
        refuse("it must be an object with \"messages\", with \"prompt\" and \"completion\", or with \"text\"");
    }
    const auto isReply = [](const Json& message) { return message["role"] == Json("assistant"); };
    if (std::none_of(example.messages.begin() + example.firstLearnt, example.messages.end(), isReply))
        refuse("it has no message of the assistant to learn");
    if (isReply(example.messages.front()))
        refuse("it starts with the assistant, who has nothing to reply to");
    return example;
}

} // namespace

DataKind dataKindOf(const fs::path& path) {
    const std::string ending = lowerCase(path.extension().string());
    if (ending == ".bin" || ending == ".npy")
        return DataKind::Ids;
    return ending == ".jsonl" || ending == ".json" || ending == ".ndjson" ? DataKind::Examples : DataKind::Text;
}

void forEachLine(const FileHandle& file, const std::function<bool(std::string_view, Index)>& take) {
    const Index size = file.stamp().size;
    Index offset = size >= 3 && file.readAt(0, 3) == "\xEF\xBB\xBF" ? 3 : 0;
    for (Index bytes = 1 << 20; offset < size;) {
        const std::string block = file.readAt(offset, std::min(bytes, size - offset));
        const bool isLast = offset + std::ssize(block) == size;
        // The last byte waits for the next block, as it may be the first half of a line's end.
        const auto limit = block.end() - (isLast ? 0 : 1);
        auto begin = block.begin();
        while (begin < limit) {
            const auto end = std::find_if(begin, limit, [](char c) { return c == '\n' || c == '\r'; });
            if (end == limit && !isLast)
                break;
            if (!take({begin, end}, offset + (begin - block.begin())))
                return;
            begin = end + (end == block.end() ? 0 : std::string_view(end, block.end()).starts_with("\r\n") ? 2 : 1);
        }
        if (begin == block.begin() && (bytes *= 2) > maxLineBytes)
            refuse("{} has a line of over {}", file.path().string(), formatBytes(maxLineBytes));
        offset += begin - block.begin();
    }
}

ExampleFile::ExampleFile(const fs::path& path, Index mostBytes) : m_file(FileHandle::openToRead(path)) {
    forEachLine(m_file, [&, number = Index{0}](std::string_view line, Index offset) mutable {
        ++number;
        if (const std::string_view text = trimmed(line);
            !text.empty() && !text.starts_with('#') && !text.starts_with("//"))
            m_lines.push_back({offset, std::ssize(line), number});
        return offset + std::ssize(line) < mostBytes;
    });
}

std::string ExampleFile::placeOf(Index index) const {
    return fmt::format("{}, line {}", m_file.path().string(), m_lines.at(index).number);
}

Example ExampleFile::at(Index index) const {
    const std::string text = m_file.readAt(m_lines.at(index).offset, m_lines[index].bytes);
    try {
        if (validUtf8(text) != text)
            refuse("it is not in UTF-8");
        if (trimmed(text).starts_with('['))
            refuse("it starts a list. The file needs one object on each line, as `jq -c '.[]'` writes them");
        return exampleOf(parseJson(text, "its JSON"));
    } catch (const Error& error) {
        refuse("{}: {}", placeOf(index), error.what());
    }
}

} // namespace shardscope
