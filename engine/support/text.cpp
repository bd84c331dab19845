#include "engine/support/text.h"

#include <fmt/format.h>
#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/stringbuffer.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstring>

namespace shardscope {

std::string join(const std::vector<std::string>& items, std::string_view separator) {
    return fmt::to_string(fmt::join(items, separator));
}

std::string joinFirst(const std::vector<std::string>& items, std::size_t most) {
    if (items.size() <= most)
        return join(items, ", ");
    return fmt::format("{} and {} more", join({items.begin(), items.begin() + static_cast<Index>(most)}, ", "),
                       items.size() - most);
}

std::vector<std::string> split(std::string_view text, char separator) {
    std::vector<std::string> parts(1);
    for (const char c : text) {
        if (c == separator)
            parts.emplace_back();
        else
            parts.back() += c;
    }
    return parts;
}

std::string_view trimmed(std::string_view text) {
    constexpr std::string_view blanks = " \t\r\n";
    text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
    return text.substr(0, text.find_last_not_of(blanks) + 1);
}

std::string lowerCase(std::string_view text) {
    std::string lower(text);
    for (char& c : lower)
        c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
    return lower;
}

std::optional<Index> parseIndex(std::string_view text) {
    Index value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || text.front() == '-')
        return std::nullopt;
    return value;
}

bool naturalLess(std::string_view a, std::string_view b) {
    const int order = strverscmp(std::string(a).c_str(), std::string(b).c_str());
    return order != 0 ? order < 0 : a < b;
}

std::string formatBytes(Index bytes) {
    if (bytes < 1024)
        return fmt::format("{} B", bytes);
    constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = static_cast<double>(bytes) / 1024;
    std::size_t unit = 0;
    for (; value >= 1024; ++unit)
        value /= 1024;
    return fmt::format("{:.{}f} {}", value, value < 10 ? 2 : value < 100 ? 1 : 0, units[unit]);
}

std::string formatCount(Index count) {
    std::string text = std::to_string(count);
    for (Index at = std::ssize(text) - 3; at > (count < 0 ? 1 : 0); at -= 3)
        text.insert(static_cast<std::size_t>(at), 1, ',');
    return text;
}

std::string counted(Index count, std::string_view noun) {
    return fmt::format("{} {}{}", formatCount(count), noun, count == 1 ? "" : "s");
}

Index parseBytes(std::string_view text) {
    const std::string lower = lowerCase(trimmed(text));
    double value = -1;
    const char* end = std::from_chars(lower.data(), lower.data() + lower.size(), value).ptr;
    std::string_view unit = trimmed(end);
    if (const auto power = unit.empty() ? std::string_view::npos : std::string_view("kmgt").find(unit.front());
        power != std::string_view::npos) {
        unit.remove_prefix(1);
        for (std::size_t i = 0; i <= power; ++i)
            value *= unit == "b" ? 1000 : 1024;
        unit = unit == "ib" ? "" : unit;
    }
    if (!(value >= 0 && value < 0x1p62) || !(unit.empty() || unit == "b"))
        refuse("'{}' is not a size; write it like 512M, 5GB or 1.5GiB", text);
    return static_cast<Index>(value);
}

std::string decodeText(std::string_view bytes) {
    rapidjson::MemoryStream raw(bytes.data(), bytes.size());
    rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> stream(raw);
    if (stream.GetType() == rapidjson::kUTF8)
        return std::string(bytes.substr(stream.HasBOM() ? 3 : 0));
    rapidjson::StringBuffer text;
    while (stream.Peek() != 0)
        if (!rapidjson::Transcoder<rapidjson::AutoUTF<unsigned>, rapidjson::UTF8<>>::Transcode(stream, text))
            refuse("the text has an invalid character at byte {}", raw.Tell());
    return {text.GetString(), text.GetSize()};
}

std::string validUtf8(std::string_view text) {
    if (std::ranges::all_of(text, [](unsigned char c) { return c < 0x80; }))
        return std::string(text);
    std::string valid;
    while (!text.empty()) {
        rapidjson::MemoryStream stream(text.data(), text.size());
        unsigned codePoint = 0;
        const bool decoded = rapidjson::UTF8<>::Decode(stream, &codePoint);
        valid += decoded ? text.substr(0, stream.Tell()) : "\xEF\xBF\xBD";
        text.remove_prefix(decoded ? stream.Tell() : 1);
    }
    return valid;
}

std::string shellQuoted(std::string_view word) {
    const auto plain = [](unsigned char c) {
        return c < 0x80 && (std::isalnum(c) || (c != 0 && std::strchr("_-+./:,@%", c)));
    };
    if (!word.empty() && std::ranges::all_of(word, plain))
        return std::string(word);
    return fmt::format("'{}'", join(split(word, '\''), "'\\''"));
}

} // namespace shardscope
