#include "engine/support/printable.h"

#include "engine/support/text.h"

#include <rapidjson/encodings.h>
#include <rapidjson/memorystream.h>

namespace shardscope {
namespace {

/// Matches control characters, line and paragraph separators, and what is invisible or changes the direction of text.
bool isUnprintable(unsigned code) {
    const auto within = [code](unsigned first, unsigned last) { return code >= first && code <= last; };
    return code < 0x20 || within(0x7F, 0x9F) || code == 0x61C || code == 0x200B || within(0x200E, 0x200F) ||
           within(0x2028, 0x202E) || within(0x2060, 0x206F) || code == 0xFEFF;
}

std::string escaped(std::string_view text, bool multiline, bool asJson) {
    const std::string valid = validUtf8(text);
    std::string safe;
    safe.reserve(valid.size());
    for (rapidjson::MemoryStream stream(valid.data(), valid.size()); stream.Tell() < valid.size();) {
        const std::size_t begin = stream.Tell();
        unsigned code = 0;
        rapidjson::UTF8<>::Decode(stream, &code);
        if (isUnprintable(code) && !(multiline && code == '\n'))
            safe += asJson || code > 0xFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\x{:02x}", code);
        else
            safe.append(valid, begin, stream.Tell() - begin);
    }
    return safe;
}

std::string oneLineOf(const std::vector<std::string>& lines) {
    std::string text;
    for (const std::string& line : lines) {
        if (!text.empty())
            text += text.ends_with(':') || text.ends_with('.') ? " " : line.starts_with(' ') ? "; " : ". ";
        text += trimmed(line);
    }
    return text;
}

std::vector<std::string> listOf(std::string heading, const std::vector<std::string>& items, std::string advice) {
    std::vector<std::string> lines{std::move(heading)};
    for (const std::string& item : items)
        lines.push_back("  " + item);
    if (!advice.empty())
        lines.push_back(std::move(advice));
    return lines;
}

} // namespace

std::string printable(std::string_view text, bool multiline) {
    return escaped(text, multiline, false);
}

std::string printableJson(std::string_view text) {
    return escaped(text, true, true);
}

MultilineError::MultilineError(Kind kind, std::vector<std::string> lines)
    : Error(kind, oneLineOf(lines)), m_lines(std::move(lines)) {}

void refuseWithList(std::string heading, const std::vector<std::string>& items, std::string advice) {
    refuseInLines(listOf(std::move(heading), items, std::move(advice)));
}

void failWithList(std::string heading, const std::vector<std::string>& items, std::string advice) {
    failInLines(listOf(std::move(heading), items, std::move(advice)));
}

void refuseInLines(std::vector<std::string> lines) {
    throw MultilineError(Error::Kind::Input, std::move(lines));
}

void failInLines(std::vector<std::string> lines) {
    throw MultilineError(Error::Kind::Finding, std::move(lines));
}

std::vector<std::string> shortened(std::vector<std::string> lines, std::size_t most, std::string_view where) {
    if (lines.size() > most + 1) {
        lines[most] = fmt::format("and {} more{}", lines.size() - most, where);
        lines.resize(most + 1);
    }
    return lines;
}

int exitStatusOf(const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    return ours != nullptr ? ours->exitStatus() : 2;
}

std::string printableMessage(const std::exception& error) {
    const auto* multiline = dynamic_cast<const MultilineError*>(&error);
    if (multiline == nullptr)
        return printable(error.what());
    std::vector<std::string> lines;
    for (const std::string& line : multiline->lines())
        lines.push_back(printable(line));
    return join(lines, "\n");
}

} // namespace shardscope
