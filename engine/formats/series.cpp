#include "engine/formats/series.h"

#include "engine/support/text.h"

namespace shardscope {

std::optional<Index> numberInName(std::string_view name) {
    constexpr std::string_view digits = "0123456789";
    const std::size_t end = name.find_last_of(digits) + 1;
    const std::size_t begin = name.substr(0, end).find_last_not_of(digits) + 1;
    return parseIndex(name.substr(begin, end - begin));
}

bool countsSteps(const std::string& name) {
    return std::ranges::any_of(std::array{"step", "checkpoint", "ckpt", "iter", "epoch"},
                               [&](const char* word) { return lowerCase(name).find(word) != std::string::npos; });
}

bool areOfOneSeries(const std::string& a, const std::string& b) {
    return withoutDigits(a) == withoutDigits(b);
}

std::vector<std::string> seriesOf(const Location& checkpoint) {
    const std::string own = checkpoint.name();
    std::vector<std::string> names;
    for (FolderEntry& entry : checkpoint.parent().listIfReadable())
        if (areOfOneSeries(entry.name, own))
            names.push_back(std::move(entry.name));
    std::ranges::sort(names, naturalLess);
    return names;
}

std::optional<std::string> markedTagOf(const Listing& saves) {
    for (const TagMarker& marker : tagMarkers()) {
        if (!saves.has(marker.file) || !(saves.chosen.empty() || saves.chosen == marker.file))
            continue;
        const Location file = saves.folder / marker.file;
        const std::string text = file.readText(4096);
        std::string tag = marker.folderOf(trimmed(text));
        // verl shares its marker with Megatron, but names its steps otherwise.
        if (const std::string ofVerl = fmt::format("global_step_{}", trimmed(text));
            !saves.folders.contains(tag) && tag.starts_with("iter_") &&
            std::ranges::any_of(saves.folders, [&](const std::string& name) { return areOfOneSeries(name, ofVerl); }))
            tag = ofVerl;
        while (tag.ends_with('/'))
            tag.pop_back();
        if (!isPlainName(tag))
            refuse("{} must hold the name of a folder beside it, and holds '{}'", file.string(), trimmed(text));
        return tag;
    }
    return std::nullopt;
}

std::string tagOfStep(Index step) {
    return fmt::format("global_step{}", step);
}

std::map<Index, std::string> tagsByStep(const Location& saves) {
    std::map<Index, std::string> tags;
    for (std::string& name : seriesOf(saves / tagOfStep(0)))
        if (const std::optional<Index> step = numberInName(name); step && name == tagOfStep(*step))
            tags.emplace(*step, std::move(name));
    return tags;
}

} // namespace shardscope
