#include "engine/formats/common/file_names.h"

#include "engine/support/text.h"

#include <re2/re2.h>

#include <algorithm>

namespace shardscope {

const std::vector<TagMarker>& tagMarkers() {
    constexpr auto itself = [](std::string_view content) { return std::string(content); };
    constexpr auto iteration = [](std::string_view content) {
        const std::optional<Index> number = parseIndex(content);
        return number ? fmt::format("iter_{:07}", *number) : std::string(content);
    };
    static const std::vector<TagMarker> all{
        {"latest", itself}, {"latest_universal", itself}, {"latest_checkpointed_iteration.txt", iteration}};
    return all;
}

bool isTagMarker(std::string_view name) {
    return std::ranges::find(tagMarkers(), name, &TagMarker::file) != tagMarkers().end();
}

bool isCheckpointFileName(std::string_view name) {
    const std::string lower = lowerCase(name);
    return lower.ends_with(".safetensors") || lower.ends_with(".pt") || lower.ends_with(".pth") ||
           lower.ends_with(".ckpt") || (lower.ends_with(".bin") && name.find("model") != std::string_view::npos);
}

bool isPlainName(std::string_view name) {
    return !name.empty() && name != "." && name != ".." && name.size() <= 255 &&
           name.find_first_of(std::string_view("/\0", 2)) == std::string_view::npos;
}

std::string withoutDigits(std::string name) {
    std::erase_if(name, [](char c) { return c >= '0' && c <= '9'; });
    return name;
}

std::optional<std::vector<int>> matchNumbers(std::string_view name, std::string_view pattern) {
    std::vector<int> numbers;
    for (std::size_t hole = pattern.find("{}"); hole != std::string_view::npos; hole = pattern.find("{}")) {
        if (!name.starts_with(pattern.substr(0, hole)))
            return std::nullopt;
        name.remove_prefix(hole);
        pattern.remove_prefix(hole + 2);
        const std::size_t digits = std::min(name.find_first_not_of("0123456789"), name.size());
        if (digits == 0 || digits > 9)
            return std::nullopt;
        numbers.push_back(static_cast<int>(*parseIndex(name.substr(0, digits))));
        name.remove_prefix(digits);
    }
    return name == pattern ? std::optional(std::move(numbers)) : std::nullopt;
}

bool namesOneRank(const std::string& name) {
    return withoutRank(name) != name;
}

std::string withoutRank(std::string name) {
    static const RE2 number(R"((?i)((?:^|[^a-z])rank[-_.]?|^consolidated\.)\d+)");
    RE2::GlobalReplace(&name, number, R"(\1)");
    return name;
}

} // namespace shardscope
