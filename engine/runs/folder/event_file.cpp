#include "engine/runs/folder/event_file.h"

#include "engine/support/task.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <algorithm>
#include <cstring>

namespace shardscope {
namespace {

constexpr std::size_t maxLineBytes = 64 << 20;

Index sizeOf(const fs::path& file) {
    std::error_code error;
    const auto size = static_cast<Index>(fs::file_size(file, error));
    return error ? 0 : size;
}

/// Quotes within a record's texts are escaped, so this occurs only as its type.
std::string markerOf(std::string_view type) {
    return fmt::format(R"("type":"{}")", type);
}

std::string withoutSteps(std::string_view lines) {
    const std::string marker = markerOf(StepEvent::type);
    std::string kept;
    for (std::size_t begin = 0, end = 0; (end = lines.find('\n', begin)) != std::string_view::npos; begin = end + 1)
        if (const std::string_view line = lines.substr(begin, end + 1 - begin); line.find(marker) == std::string::npos)
            kept += line;
    return kept;
}

std::vector<ParsedEvents> parseInParallel(std::string_view lines) {
    constexpr std::size_t pieceBytes = 256 << 10;
    std::vector<std::string_view> pieces;
    while (!lines.empty()) {
        pieces.push_back(lines.substr(0, lines.find('\n', std::min(pieceBytes, lines.size() - 1)) + 1));
        lines.remove_prefix(pieces.back().size());
    }
    std::vector<ParsedEvents> parsed(pieces.size());
    parallelFor(std::ssize(pieces), [&](Index piece, int) {
        parsed[static_cast<std::size_t>(piece)] = parseEvents(pieces[static_cast<std::size_t>(piece)]);
    });
    return parsed;
}

} // namespace

Index EventTail::unread() const {
    return std::max<Index>(0, sizeOf(m_file) - m_offset);
}

std::string EventTail::readLines() {
    const Index bytes = std::min(unread(), blockBytes);
    if (bytes == 0)
        return {};
    std::string text = std::move(m_partial) + FileHandle::openToRead(m_file).readAt(m_offset, bytes);
    m_offset += bytes;
    const std::size_t completeBytes = text.rfind('\n') + 1;
    // What is left of an endless line counts as damaged when it ends.
    m_partial = text.size() - completeBytes > maxLineBytes ? "?" : text.substr(completeBytes);
    text.resize(completeBytes);
    return text;
}

std::vector<LocatedEvent> EventTail::readLocated() {
    const Index start = position();
    const std::string text = readLines();
    std::vector<std::string_view> lines;
    for (std::string_view rest = text; !rest.empty(); rest.remove_prefix(lines.back().size()))
        lines.push_back(rest.substr(0, rest.find('\n') + 1));
    std::vector<ParsedEvents> parsed(lines.size());
    parallelFor(std::ssize(lines), [&](Index line, int) {
        parsed[static_cast<std::size_t>(line)] = parseEvents(lines[static_cast<std::size_t>(line)]);
    });
    std::vector<LocatedEvent> events;
    for (std::size_t line = 0; line < lines.size(); ++line)
        for (Event& event : parsed[line].events)
            events.push_back({std::move(event), start + (lines[line].data() - text.data()), std::ssize(lines[line])});
    return events;
}

std::vector<Event> EventTail::read(bool withSteps) {
    std::string text = readLines();
    std::vector<Event> events;
    for (ParsedEvents& piece : parseInParallel(withSteps ? text : text = withoutSteps(text))) {
        std::ranges::move(piece.events, std::back_inserter(events));
        m_damagedLines += piece.damagedLines;
        if (m_firstDamage.empty())
            m_firstDamage = piece.firstDamage;
    }
    return events;
}

void EventTail::skipToLast(Index bytes) {
    if (unread() <= bytes)
        return;
    const Index start = sizeOf(m_file) - bytes;
    m_offset = start + static_cast<Index>(FileHandle::openToRead(m_file).readAt(start, bytes).find('\n') + 1);
    m_partial.clear();
}

std::optional<Event> findLastEvent(const fs::path& file, std::string_view type, Index maxStep, Index bytes) {
    const std::string marker = markerOf(type);
    Index offset = sizeOf(file);
    const Index floor = std::max<Index>(0, offset - bytes);
    std::string text;
    for (Index block = 16 << 10; offset > floor && text.size() < maxLineBytes;
         block = std::min<Index>(4 * block, 256 << 10)) {
        const Index count = std::min(block, offset - floor);
        offset -= count;
        text.insert(0, FileHandle::openToRead(file).readAt(offset, count));
        // The first line may have begun in the block before.
        const std::size_t first = offset == 0 ? 0 : std::min(text.find('\n'), text.size() - 1) + 1;
        // Most blocks lack a rare type, and memmem sees that many times faster than rfind.
        const bool occurs = ::memmem(text.data(), text.size(), marker.data(), marker.size()) != nullptr;
        for (std::size_t at = occurs ? text.rfind(marker) : 0; at != std::string::npos && at > first;
             at = text.rfind(marker, at - 1)) {
            const std::size_t begin = text.rfind('\n', at) + 1;
            const std::size_t end = text.find('\n', at);
            if (end == std::string::npos)
                continue;
            for (Event& event : parseEvents(std::string_view(text).substr(begin, end + 1 - begin)).events)
                if (std::visit([&](const auto& body) { return body.type == type && body.step <= maxStep; }, event.body))
                    return std::move(event);
        }
        text.resize(first);
    }
    return std::nullopt;
}

std::string tailOfFile(const fs::path& file, Index bytes) {
    const Index size = sizeOf(file);
    if (size == 0)
        return {};
    const std::string text =
        FileHandle::openToRead(file).readAt(std::max<Index>(0, size - bytes), std::min(size, bytes));
    return size > bytes ? text.substr(text.find('\n') + 1) : text;
}

std::string tailOfOutput(const fs::path& file, Index bytes) {
    static const RE2 unseen(R"(\x1b\[[0-9;?]*[A-Za-z])");
    static const RE2 redrawn(R"([^\n]*\r([^\r\n]))");
    std::string text = validUtf8(tailOfFile(file, bytes));
    RE2::GlobalReplace(&text, unseen, "");
    RE2::GlobalReplace(&text, redrawn, R"(\1)");
    std::erase(text, '\r');
    RE2::GlobalReplace(&text, "\t", "    ");
    return text;
}

} // namespace shardscope
