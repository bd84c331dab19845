#include "engine/formats/locate.h"

#include "engine/formats/companions.h"
#include "engine/formats/open.h"
#include "engine/formats/registry.h"
#include "engine/formats/series.h"
#include "engine/formats/trainers/trainer_folder.h"
#include "engine/storage/store.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

/// The deepest search passes a run folder, its checkpoints, a Trainer's step, and the tag.
constexpr int deepestSearch = 3;

std::vector<std::string> naturallySorted(std::vector<std::string> names) {
    std::ranges::sort(names, naturalLess);
    return names;
}

/// Lightning resumes DeepSpeed's checkpoint from the folder above the tag.
bool isLightningFolder(const Listing& listing) {
    return listing.folder.key().ends_with(".ckpt") && listing.folders.contains("checkpoint");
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

/// A folder that is empty or closed to us holds no checkpoint.
bool isListable(const Location& folder) {
    return !folder.listIfReadable().empty();
}

void collect(const Listing& listing, int depth, std::vector<Location>& found) {
    const Format* format = formatOf(listing);
    if ((format && isSharded(*format)) || trainerOf(listing) || isLightningFolder(listing) ||
        (!format && hasFileForEachRank(listing)))
        return found.push_back(listing.folder);
    const std::size_t before = found.size();
    for (const std::string& name : naturallySorted({listing.folders.begin(), listing.folders.end()})) {
        // PyTorch keeps the ranks' pieces in this folder, after it has joined them into the model beside it.
        if (format && name == "sharded")
            continue;
        if (depth < deepestSearch && !name.starts_with('.') && isListable(listing.folder / name))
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

[[noreturn]] void refuseUnknown(const Location& path, const Listing& listing) {
    std::string found = describeForeign(listing);
    if (listing.has("pytorch_model_fsdp_rank0.bin"))
        found = "FSDP1's LOCAL_STATE_DICT, whose flat parameters have no names or shapes. Resume it on as many ranks, "
                "and save with FULL_STATE_DICT";
    if (found.empty() && listing.chosen.empty() && hasFileForEachRank(listing))
        found = fmt::format("a torch.save file for each rank ({})", joinFirst(rankFilesIn(listing), 3));
    std::vector<std::string> supported;
    for (const Format& format : formats())
        supported.emplace_back(format.title);
    refuseInLines({fmt::format("{} is not a checkpoint that Shardscope reads.", path.string()),
                   fmt::format("Found: {}.", found.empty() ? describeContents(listing) : found),
                   fmt::format("Supported: {}.", join(supported, "; "))});
}

/// A tag folder belongs to the trainer's folder above it, unless it holds one of Accelerate's further models.
Located withTrainer(Located located) {
    const Listing& own = located.listing;
    const bool isTag = located.format->name == "deepspeed" || located.format->name == "universal";
    const bool isLoneFile = located.format->isConsolidated() && !own.chosen.empty();
    const std::string name = own.folder.name();
    if (isLoneFile || (isTag && !name.starts_with("global_step") && !name.starts_with(acceleratesTag)) ||
        matchNumbers(name, std::string(acceleratesTag) + "_{}"))
        return located;
    if (isTag && !isListable(own.folder.parent()))
        return located;
    Listing around = isTag ? Listing::of(own.folder.parent()) : own;
    if ((located.trainer = trainerOf(around)))
        located.around = std::move(around);
    return located;
}

/// Finds the tag of the shards in a trainer's folder. A save that died may not have written `latest`.
std::optional<std::string> tagInTrainerFolder(const Listing& listing) {
    if (listing.folders.contains(acceleratesTag))
        return std::string(acceleratesTag);
    if (const std::optional<std::string> tag = markedTagOf(listing); tag && listing.folders.contains(*tag))
        return tag;
    const auto tag =
        std::ranges::find_if(listing.folders, [](const std::string& name) { return name.starts_with("global_step"); });
    return tag == listing.folders.end() ? std::nullopt : std::optional(*tag);
}

Located locateInTrainerFolder(const Listing& listing) {
    if (const TrainerKind trainer = *trainerOf(listing); savedModelsIn(listing, trainer))
        return locateSavedModel(listing, trainer, 0);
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

/// Returns nothing unless the path names one of several models in a trainer's folder.
std::optional<Located> locateModelAlone(const Location& path) {
    if (!namesSavedModel(path.name()) || !isListable(path.parent()))
        return std::nullopt;
    const Listing folder = Listing::of(path.parent());
    const std::optional<TrainerKind> trainer = trainerOf(folder);
    const std::optional<SavedModels> models = trainer ? savedModelsIn(folder, *trainer) : std::nullopt;
    if (!models || std::ranges::count(models->entries, path.name()) == 0)
        return std::nullopt;
    const auto number = std::ranges::find(models->entries, path.name()) - models->entries.begin();
    Located located = locateSavedModel(folder, *trainer, static_cast<int>(number));
    located.isAlone = true;
    return located;
}

/// Our trainer moves `latest` after it has published a checkpoint, so a run that dies in between leaves it stale.
std::optional<std::string> newestWholeSaveOfOurs(const Listing& saves, const std::string& marked, Task& task) {
    const std::vector<std::string> tags = seriesOf(saves.folder / marked);
    for (auto tag = tags.rbegin(); tag != tags.rend() && *tag != marked; ++tag) {
        if (!saves.folders.contains(*tag))
            continue;
        if (!isSaveOfOurs(Listing::of(saves.folder / *tag)))
            return std::nullopt;
        if (openCheckpoint(saves.folder / *tag, {}, task).whole())
            return *tag;
    }
    return std::nullopt;
}

Located locateAmongSeveral(const Location& path, const Listing& listing, Task& task) {
    std::vector<Location> found;
    if (listing.chosen.empty() && describeForeign(listing).empty())
        collect(listing, 0, found);
    if (found == std::vector{listing.folder} && isLightningFolder(listing))
        found = {listing.folder / "checkpoint"};
    if (found.empty() || found.back() == listing.folder)
        refuseUnknown(path, listing);
    // A run folder leads to its save folder, whose marker says which tag counts.
    const Location parent = found.back().parent();
    const bool oneParent = std::ranges::all_of(found, [&](const Location& each) { return each.parent() == parent; });
    if (oneParent && parent != listing.folder && markedTagOf(Listing::of(parent)))
        return locate(parent, task);
    std::vector<std::string> names;
    for (const Location& each : found)
        names.push_back(fs::path(each.key()).lexically_relative(listing.folder.key()));
    if (std::ranges::any_of(names, [&](const std::string& name) { return !areOfOneSeries(name, names.back()); }))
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

} // namespace

Location resolvedSource(const Location& path) {
    path.store().requireSource(path);
    return path.resolved();
}

Located locateSavedModel(const Listing& folder, TrainerKind trainer, int number) {
    Located located{.listing = folder,
                    .around = folder,
                    .trainer = trainer,
                    .models = savedModelsIn(folder, trainer),
                    .modelNumber = number};
    const std::string& entry = located.models->entries.at(number);
    if (folder.folders.contains(entry) && located.models->format.empty()) {
        located.listing = Listing::of(folder.folder / entry);
        located.format = formatOf(located.listing);
    } else if (!located.models->format.empty() && (folder.has(entry) || isListable(folder.folder / entry))) {
        located.listing.chosen = entry;
        located.format = &formatNamed(located.models->format);
    }
    if (!located.format)
        fail("{} was saved with {}, and {} is missing or holds no checkpoint", folder.folder.string(),
             counted(std::ssize(located.models->entries), "model"), entry);
    return located;
}

Located locate(const Location& path, Task& task) {
    if (std::optional<Located> alone = locateModelAlone(path))
        return std::move(*alone);
    const bool isFolder = path.isFolder();
    Listing listing = Listing::of(isFolder ? path : path.parent());
    listing.chosen = isFolder ? "" : path.name();
    const bool meansFolder = isFolder || listing.chosen == "latest" || listing.chosen == trainerStateFile;
    if (meansFolder && trainerOf(listing))
        return locateInTrainerFolder(listing);
    std::optional<std::string> tag = markedTagOf(listing);
    if (tag) {
        tag = newestWholeSaveOfOurs(listing, *tag, task).value_or(*tag);
        if (!listing.folders.contains(*tag))
            fail("{} names {} as its latest checkpoint, and that folder is missing; `shardscope latest` finds the "
                 "newest whole one",
                 listing.folder.string(), *tag);
        listing = Listing::of(listing.folder / *tag);
        if (trainerOf(listing) == TrainerKind::Verl) {
            Located step = locateInTrainerFolder(listing);
            step.wasChosen = true;
            return step;
        }
    }
    if (const Format* format = formatOf(listing))
        return withTrainer({.listing = std::move(listing), .format = format, .wasChosen = tag.has_value()});
    return locateAmongSeveral(path, listing, task);
}

std::optional<Finding> findNewerCheckpoint(const Located& located) {
    const Listing& own = located.around ? *located.around : located.listing;
    // Lightning has one tag in each of its checkpoints, so it is these that form the series.
    const bool isInLightning = own.folder.name() == "checkpoint" && own.folder.parent().key().ends_with(".ckpt");
    const bool wasChosen = located.wasChosen && !isInLightning;
    const Location read = isInLightning                                             ? own.folder.parent()
                          : located.format->isConsolidated() && !own.chosen.empty() ? own.folder / own.chosen
                                                                                    : own.folder;
    const std::string name = read.name();
    if (!wasChosen && (!countsSteps(name) || withoutDigits(name) == name))
        return std::nullopt;
    std::string newest = name;
    for (const std::string& other : seriesOf(read))
        if (naturalLess(newest, other) && withoutRank(other) != withoutRank(name))
            newest = other;
    if (newest == name)
        return std::nullopt;
    return Finding{.severity = wasChosen ? Severity::Warning : Severity::Note,
                   .code = std::string(finding::newerCheckpoint),
                   .message = fmt::format("this is {}{}, and the newer {} lies beside it", name,
                                          wasChosen ? ", which the save folder marks as its latest" : "", newest),
                   .advice = "`shardscope latest` finds the newest one that is whole."};
}

std::vector<Location> checkpointsIn(const Location& folder) {
    if (!resolvedSource(folder).isFolder())
        return {folder};
    std::vector<Location> found;
    collect(Listing::of(folder), 0, found);
    return found;
}

} // namespace shardscope
