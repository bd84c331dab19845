#include "engine/formats/common/format.h"

#include "engine/formats/trainers/trainer_folder.h"
#include "engine/support/text.h"

namespace shardscope {

Listing Listing::of(const fs::path& folder) {
    Listing listing{folder};
    listing.include(folder);
    return listing;
}

void Listing::include(const fs::path& other) {
    std::error_code error;
    fs::directory_iterator entries(other, error);
    if (error)
        refuse("cannot list {}: {}", other.string(), error.message());
    for (const fs::directory_entry& entry : entries) {
        if (entry.is_directory(error))
            folders.insert(entry.path().filename());
        else
            files.emplace(entry.path().filename(), entry.path());
    }
    if (!folders.contains(fsdpModelFolder.substr(0, fsdpModelFolder.size() - 1)))
        return;
    for (const std::string_view part : {fsdpModelFolder, fsdpOptimizerFolder})
        for (const fs::directory_entry& entry : fs::directory_iterator(other / part, error))
            files.emplace(std::string(part) + entry.path().filename().string(), entry.path());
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

} // namespace shardscope
