#include "engine/formats/locate.h"

#include "engine/conversion/staging.h"
#include "engine/formats/companions.h"
#include "engine/formats/registry.h"
#include "engine/formats/trainers/trainer_folder.h"
#include "engine/support/byte_order_mark.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

/// A run folder, its checkpoints, a Trainer's step, and the tag.
constexpr int deepestSearch = 3;
/// Accelerate gives DeepSpeed this tag for its first model, and numbers the others. `latest` names the last of them.
constexpr std::string_view firstModelTag = "pytorch_model";

/// The folder that a save folder's marker names, if it has a marker.
std::optional<std::string> tagOf(const Listing& listing) {
    for (const TagMarker& marker : tagMarkers()) {
        if (!listing.has(marker.file) || !(listing.chosen.empty() || listing.chosen == marker.file))
            continue;
        const std::string text(withoutByteOrderMark(readFile(listing.folder / marker.file, 4096)));
        std::string tag = marker.folderOf(trimmed(text));
        while (tag.ends_with('/'))
            tag.pop_back();
        if (!isPlainName(tag))
            refuse("{} must hold the name of a folder beside it, and holds '{}'",
                   (listing.folder / marker.file).string(), trimmed(text));
        return tag;
    }
    return std::nullopt;
}

std::vector<std::string> naturallySorted(std::vector<std::string> names) {
    std::ranges::sort(names, naturalLess);
    return names;
}

/// Lightning resumes DeepSpeed's checkpoint from the folder above the tag.
bool isLightningFolder(const Listing& listing) {
    return listing.folder.extension() == ".ckpt" && listing.folders.contains("checkpoint");
}

std::vector<std::string> rankFilesIn(const Listing& listing) {
    std::vector<std::string> names;
    for (const auto& [name, path] : listing.files)
        if (isCheckpointFileName(name) && namesOneRank(name))
            names.push_back(name);
    return names;
}

bool hasFileForEachRank(const Listing& listing) {
    std::set<std::string> stems;
    return std::ranges::any_of(rankFilesIn(listing),
                               [&](const std::string& name) { return !stems.insert(withoutRank(name)).second; });
}

void collect(const Listing& listing, int depth, std::vector<fs::path>& found) {
    const Format* format = formatOf(listing);
    if ((format && !format->consolidated) || trainerOf(listing) || isLightningFolder(listing) ||
        (!format && hasFileForEachRank(listing)))
        return found.push_back(listing.folder);
    const std::size_t before = found.size();
    for (const std::string& name : naturallySorted({listing.folders.begin(), listing.folders.end()})) {
        std::error_code error;
        const bool isReadable = (fs::directory_iterator(listing.folder / name, error), !error);
        if (depth < deepestSearch && isReadable && !name.starts_with('.'))
            collect(Listing::of(listing.folder / name), depth + 1, found);
    }
    if (found.size() > before)
        return;
    if (format)
        return found.push_back(listing.folder);
    std::vector<std::string> loose;
    for (const auto& [name, path] : listing.files)
        if (isCheckpointFileName(name) && !name.starts_with('.'))
            loose.push_back(name);
    for (const std::string& name : naturallySorted(std::move(loose)))
        found.push_back(listing.folder / name);
}

std::string describeContents(const Listing& listing) {
    std::vector<std::string> names(listing.folders.begin(), listing.folders.end());
    for (const auto& [name, file] : listing.files)
        names.push_back(name);
    return !listing.chosen.empty() ? "a file of another kind" : names.empty() ? "an empty folder" : joinFirst(names);
}

[[noreturn]] void refuseUnknown(const fs::path& path, const Listing& listing) {
    std::string found = describeForeign(listing);
    if (found.empty() && listing.chosen.empty() && hasFileForEachRank(listing))
        found = fmt::format("a torch.save file for each rank ({})", joinFirst(rankFilesIn(listing), 3));
    std::vector<std::string> supported;
    for (const Format& format : formats())
        supported.emplace_back(format.description);
    refuseInLines({fmt::format("{} is not a checkpoint that Shardscope reads.", path.string()),
                   fmt::format("Found: {}.", found.empty() ? describeContents(listing) : found),
                   fmt::format("Supported: {}.", join(supported, "; "))});
}

/// A tag folder belongs to the trainer's folder above it, unless it holds one of Accelerate's further models.
Located withTrainer(Located located) {
    const Listing& own = located.listing;
    const bool isTag = located.format->name == "deepspeed" || located.format->name == "universal";
    const bool isLoneFile = located.format->consolidated && !own.chosen.empty();
    const std::string name = own.folder.filename();
    if (isLoneFile || (isTag && !name.starts_with("global_step") && !name.starts_with(firstModelTag)) ||
        matchNumbers(name, std::string(firstModelTag) + "_{}"))
        return located;
    std::error_code unreadable;
    if (isTag && (fs::directory_iterator(own.folder.parent_path(), unreadable), unreadable))
        return located;
    Listing around = isTag ? Listing::of(own.folder.parent_path()) : own;
    if ((located.trainer = trainerOf(around)))
        located.around = std::move(around);
    return located;
}

/// The tag of the shards in a trainer's folder. A save that died may not have written `latest`.
std::optional<std::string> tagInTrainerFolder(const Listing& listing) {
    if (listing.folders.contains(firstModelTag))
        return std::string(firstModelTag);
    if (const std::optional<std::string> tag = tagOf(listing); tag && listing.folders.contains(*tag))
        return tag;
    const auto tag =
        std::ranges::find_if(listing.folders, [](const std::string& name) { return name.starts_with("global_step"); });
    return tag == listing.folders.end() ? std::nullopt : std::optional(*tag);
}

Located locateInTrainerFolder(const Listing& listing) {
    const std::optional<std::string> tag = tagInTrainerFolder(listing);
    Listing own = tag ? Listing::of(listing.folder / *tag) : listing;
    if (tag && !formatOf(own))
        own = listing;
    own.chosen.clear();
    const Format* format = formatOf(own);
    if (!format && (hasFileForEachRank(own) || !describeForeign(own).empty()))
        refuseUnknown(listing.folder, own);
    if (!format)
        fail("the save in {} did not finish: it has no weights, only {}", listing.folder.string(),
             describeContents(own));
    return {std::move(own), format, listing, trainerOf(listing)};
}

/// Our trainer moves `latest` after it has published a checkpoint, so a run that dies in between leaves it stale.
std::optional<std::string> newestWholeSaveOfOurs(const Listing& saves, const std::string& marked, Task& task) {
    std::vector<std::string> tags = naturallySorted({saves.folders.begin(), saves.folders.end()});
    std::erase_if(tags, [&](const std::string& tag) { return withoutDigits(tag) != withoutDigits(marked); });
    for (auto tag = tags.rbegin(); tag != tags.rend() && *tag != marked; ++tag) {
        if (!isSaveOfOurs(Listing::of(saves.folder / *tag)))
            return std::nullopt;
        if (openCheckpoint(saves.folder / *tag, {}, task).whole())
            return *tag;
    }
    return std::nullopt;
}

Located locateAmongSeveral(const fs::path& path, const Listing& listing, Task& task) {
    std::vector<fs::path> found;
    if (listing.chosen.empty() && describeForeign(listing).empty())
        collect(listing, 0, found);
    if (found == std::vector{listing.folder} && isLightningFolder(listing))
        found = {listing.folder / "checkpoint"};
    if (found.empty() || found.back() == listing.folder)
        refuseUnknown(path, listing);
    // A run folder leads to its save folder, whose marker says which tag counts.
    const fs::path parent = found.back().parent_path();
    const bool oneParent =
        std::ranges::all_of(found, [&](const fs::path& each) { return each.parent_path() == parent; });
    if (oneParent && parent != listing.folder && tagOf(Listing::of(parent)))
        return locate(parent, task);
    std::vector<std::string> names;
    for (const fs::path& each : found)
        names.push_back(each.lexically_relative(listing.folder));
    if (std::ranges::any_of(
            names, [&](const std::string& name) { return withoutDigits(name) != withoutDigits(names.back()); }))
        refuse("{} holds {}; name one of them: {}", path.string(), counted(std::ssize(names), "checkpoint"),
               joinFirst(names));
    Located located = locate(found.back(), task);
    if (found.size() > 1)
        located.notes.push_back({.severity = Severity::Warning,
                                 .code = "several_checkpoints",
                                 .message = fmt::format("{} holds {}; this is the last, {}", path.string(),
                                                        counted(std::ssize(names), "checkpoint"), names.back())});
    return located;
}

/// Names such as "dp2" and "dp4" also differ only in their numbers.
bool countsSteps(const std::string& name) {
    return std::ranges::any_of(std::array{"step", "checkpoint", "ckpt", "iter", "epoch"},
                               [&](const char* word) { return lowerCase(name).find(word) != std::string::npos; });
}

} // namespace

fs::path existingPath(const fs::path& path) {
    std::error_code error;
    if (!fs::exists(path, error))
        refuse("cannot open {}: {}", path.string(), error ? error.message() : "no such file or folder");
    if (Staging::contains(path))
        refuse("{} is the unfinished output of a conversion", path.string());
    return fs::is_directory(path) ? fs::canonical(path) : resolvedDestination(path);
}

Located locate(const fs::path& path, Task& task) {
    const bool isFolder = fs::is_directory(path);
    Listing listing = Listing::of(isFolder ? path : path.parent_path());
    listing.chosen = isFolder ? "" : path.filename().string();
    const bool meansFolder = isFolder || listing.chosen == "latest" || listing.chosen == trainerStateFile;
    if (meansFolder && trainerOf(listing))
        return locateInTrainerFolder(listing);
    std::optional<std::string> tag = tagOf(listing);
    if (tag) {
        tag = newestWholeSaveOfOurs(listing, *tag, task).value_or(*tag);
        if (!listing.folders.contains(*tag))
            fail("{} names {} as its latest checkpoint, and that folder is missing; `shardscope latest` finds the "
                 "newest whole one",
                 listing.folder.string(), *tag);
        listing = Listing::of(listing.folder / *tag);
    }
    if (const Format* format = formatOf(listing))
        return withTrainer({.listing = std::move(listing), .format = format, .wasChosen = tag.has_value()});
    return locateAmongSeveral(path, listing, task);
}

std::optional<Finding> findNewerCheckpoint(const Located& located) {
    const Listing& own = located.around ? *located.around : located.listing;
    const fs::path read = located.format->consolidated && !own.chosen.empty() ? own.folder / own.chosen : own.folder;
    const std::string name = read.filename();
    if (!located.wasChosen && (!countsSteps(name) || withoutDigits(name) == name))
        return std::nullopt;
    std::string newest = name;
    std::error_code unreadable;
    for (const fs::directory_entry& entry : fs::directory_iterator(read.parent_path(), unreadable))
        if (const std::string other = entry.path().filename(); withoutDigits(other) == withoutDigits(name) &&
                                                               naturalLess(newest, other) &&
                                                               withoutRank(other) != withoutRank(name))
            newest = other;
    if (newest == name)
        return std::nullopt;
    return Finding{.severity = located.wasChosen ? Severity::Warning : Severity::Note,
                   .code = std::string(finding::newerCheckpoint),
                   .message =
                       fmt::format("this is {}{}, and the newer {} lies beside it", name,
                                   located.wasChosen ? ", which the save folder marks as its latest" : "", newest),
                   .advice = "`shardscope latest` finds the newest one that is whole."};
}

std::vector<fs::path> listCheckpoints(const fs::path& folder) {
    if (!fs::is_directory(existingPath(folder)))
        return {folder};
    std::vector<fs::path> found;
    collect(Listing::of(folder), 0, found);
    return found;
}

} // namespace shardscope
