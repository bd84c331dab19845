#include "engine/support/json_edit.h"

#include "engine/support/error.h"
#include "engine/support/text.h"

#include <algorithm>
#include <span>

namespace shardscope {
namespace {

constexpr std::size_t none = std::string_view::npos;

struct Member {
    std::string key;
    std::size_t begin = 0;
    std::size_t valueBegin = 0;
    std::size_t valueEnd = 0;
    /// This is the position of the comma after the member.
    std::size_t comma = none;
};

/// Finds where things are in text that the parser has accepted; the parser itself tells no positions.
class Scanner {
public:
    explicit Scanner(std::string_view text) : m_text(text) {}

    std::size_t skipBlank(std::size_t at) const {
        for (;;) {
            at = std::min(m_text.find_first_not_of(" \t\r\n", at), m_text.size());
            if (m_text.substr(at, 2) == "//")
                at = m_text.find('\n', at);
            else if (m_text.substr(at, 2) == "/*")
                at = m_text.find("*/", at + 2) + 2;
            else
                return at;
        }
    }

    std::vector<Member> membersOf(std::size_t brace) const {
        std::vector<Member> members;
        for (std::size_t at = skipBlank(brace + 1); m_text.at(at) != '}';) {
            const std::size_t keyEnd = skipValue(at);
            Member member{parseJson(m_text.substr(at, keyEnd - at), "key").string(), at,
                          skipBlank(skipBlank(keyEnd) + 1)};
            member.valueEnd = skipValue(member.valueBegin);
            at = skipBlank(member.valueEnd);
            if (m_text.at(at) == ',') {
                member.comma = at;
                at = skipBlank(at + 1);
            }
            members.push_back(std::move(member));
        }
        return members;
    }

private:
    std::size_t skipValue(std::size_t at) const {
        const char first = m_text.at(at);
        if (first == '"') {
            for (++at; m_text.at(at) != '"'; ++at)
                at += m_text[at] == '\\' ? 1 : 0;
            return at + 1;
        }
        if (first != '{' && first != '[')
            return m_text.find_first_of(" \t\r\n,]}/", at);
        for (at = skipBlank(at + 1); m_text.at(at) != '}' && m_text[at] != ']';)
            at = skipBlank(m_text[at] == ',' || m_text[at] == ':' ? at + 1 : skipValue(at));
        return at + 1;
    }

    std::string_view m_text;
};

std::string textOf(std::span<const std::string> keys, const Json& value) {
    return keys.empty() ? toText(value) : fmt::format("{{{}: {}}}", toText(keys[0]), textOf(keys.subspan(1), value));
}

/// Returns what goes before a new member: the last one's line break and indent, or a space if that shares its line.
std::string gapBefore(const std::string& text, const Member& member) {
    const std::size_t before = text.find_last_not_of(" \t", member.begin - 1);
    if (text[before] != '\n')
        return " ";
    const std::size_t start = before - (text[before - 1] == '\r' ? 1 : 0);
    return text.substr(start, member.begin - start);
}

void insertMember(std::string& text, std::size_t brace, const std::vector<Member>& members, const std::string& entry) {
    if (members.empty()) {
        text.insert(brace + 1, entry);
        return;
    }
    const Member& last = members.back();
    const std::string gap = gapBefore(text, last);
    std::size_t at = last.comma == none ? last.valueEnd : last.comma + 1;
    // A comment at the end of the line stays with its key.
    if (const std::size_t next = text.find_first_not_of(" \t", at); gap != " " && text.compare(next, 2, "//") == 0) {
        // Only a line feed ends the comment, although a carriage return may stand inside it.
        at = text.find('\n', next);
        at -= text[at - 1] == '\r' ? 1 : 0;
    }
    text.insert(at, gap + entry);
    if (last.comma == none)
        text.insert(last.valueEnd, ",");
}

void removeMember(std::string& text, const std::vector<Member>& members, std::size_t position) {
    const Member& member = members[position];
    std::size_t begin = member.begin;
    std::size_t end = text.find_first_not_of(" \t", member.comma == none ? member.valueEnd : member.comma + 1);
    if (const std::string gap = gapBefore(text, member); gap != " " && (text[end] == '\n' || text[end] == '\r'))
        begin -= gap.size();
    else if (gap == " " && member.comma == none)
        begin = text.find_last_not_of(" \t", begin - 1) + 1;
    text.erase(begin, end - begin);
    if (member.comma == none && position > 0)
        text.erase(members[position - 1].comma, 1);
}

} // namespace

std::string withConfigValue(std::string text, std::string_view path, const Json& value) {
    if (!parseJson(text, "config").isObject() || text.find('\0') != none)
        refuse("a config is one JSON object, in UTF-8");
    const std::vector<std::string> names = split(path, '.');
    std::size_t brace = Scanner(text).skipBlank(0);
    for (std::span<const std::string> keys = names;; keys = keys.subspan(1)) {
        const std::vector<Member> members = Scanner(text).membersOf(brace);
        // Of duplicate keys the last counts.
        const auto found = std::ranges::find(members.rbegin(), members.rend(), keys[0], &Member::key);
        if (found != members.rend() && keys.size() > 1 && text[found->valueBegin] == '{') {
            brace = found->valueBegin;
            continue;
        }
        if (value.isNull() && found != members.rend() && keys.size() == 1) {
            removeMember(text, members, static_cast<std::size_t>(members.rend() - found - 1));
            return withConfigValue(std::move(text), path, value);
        }
        if (value.isNull())
            return text;
        const std::string written = textOf(keys.subspan(1), value);
        if (found == members.rend())
            insertMember(text, brace, members, toText(keys[0]) + ": " + written);
        else
            text.replace(found->valueBegin, found->valueEnd - found->valueBegin, written);
        return text;
    }
}

const Json& configValue(const Json& config, std::string_view path) {
    const Json* value = &config;
    for (const std::string& key : split(path, '.'))
        value = &(*value)[key];
    return *value;
}

} // namespace shardscope
