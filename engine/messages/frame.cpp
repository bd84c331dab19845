#include "engine/messages/frame.h"

#include "engine/support/text.h"

namespace shardscope {

std::string encodeFrame(Frame frame) {
    Json json;
    json.set("version", protocolVersion);
    json.set("type", nameOf(frame.type));
    json.set("id", frame.id);
    if (!frame.operation.empty())
        json.set("operation", frame.operation);
    if (!frame.body.isNull())
        json.set("body", std::move(frame.body));
    std::string line = toText(json);
    if (line.size() > maxFrameBytes)
        refuse("a {} of {} is over the limit of {} for one frame; ask for a smaller page", nameOf(frame.type),
               formatBytes(std::ssize(line)), formatBytes(maxFrameBytes));
    line += '\n';
    return line;
}

Frame parseFrame(std::string_view line) {
    Json json = parseJson(line, "frame");
    if (!json["version"].isInteger() || !json["type"].isString())
        refuse("a frame is a JSON object with a \"version\" and a \"type\"");
    if (json["version"].integer() != protocolVersion)
        refuse("the frame has protocol version {}, but this Shardscope ({}) speaks version {}",
               json["version"].integer(), programVersion(), protocolVersion);
    Frame frame{.type = fromJson<FrameType>(json["type"]),
                .id = fromJson<std::optional<std::int64_t>>(json["id"]).value_or(0),
                .operation = fromJson<std::optional<std::string>>(json["operation"]).value_or("")};
    for (auto& [key, value] : json.object())
        if (key == "body")
            frame.body = std::move(value);
    return frame;
}

FrameParser::FrameParser(OnFrame onFrame, OnBadLine onBadLine, std::size_t limit)
    : m_onFrame(std::move(onFrame)), m_onBadLine(std::move(onBadLine)), m_limit(limit) {}

void FrameParser::feed(std::string_view bytes) {
    while (!bytes.empty()) {
        const std::size_t end = bytes.find('\n');
        const std::string_view part = bytes.substr(0, end);
        if (!m_skipping && m_line.size() + part.size() > m_limit) {
            m_skipping = true;
            m_line = std::string();
            m_onBadLine(fmt::format("a frame is over the limit of {}", formatBytes(static_cast<Index>(m_limit))));
        }
        if (!m_skipping)
            m_line += part;
        if (end == std::string_view::npos)
            return;
        bytes.remove_prefix(end + 1);
        finishLine();
    }
}

void FrameParser::finishLine() {
    m_skipping = false;
    std::string line = std::exchange(m_line, {});
    // A login script may print something without a line's end, just before the server's greeting.
    if (const std::size_t greeting = line.find(R"(,"type":"hello",)"); greeting != std::string::npos && !m_hasBegun)
        line.erase(0, line.rfind('{', greeting));
    if (trimmed(line).empty())
        return;
    Frame frame;
    try {
        frame = parseFrame(line);
    } catch (const Error& error) {
        m_onBadLine(error.what());
        return;
    }
    m_hasBegun = true;
    m_onFrame(std::move(frame));
}

} // namespace shardscope
