#include "engine/conversion/destination.h"

#include "engine/formats/members.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

/// Tells whether writing there would replace a file of the source, or add one that its loader might pick up.
bool touchesSource(const Layout& source, const Location& destination) {
    if (std::ranges::any_of(source.otherModels, [&](const auto& other) { return touchesSource(*other, destination); }))
        return true;
    if (!source.tag.empty() && destination.parent() == source.folder.parent() && isTagMarker(destination.name()))
        return true;
    std::set<Location> folders;
    for (const File& file : source.files) {
        if (file.location.empty() || file.status == FileStatus::Missing)
            continue;
        const Location listed = file.location.resolved();
        if (listed.isWithin(destination) || listed.store().followLink(listed).isWithin(destination))
            return true;
        if (!file.isBorrowed)
            folders.insert(listed.parent());
    }
    // A lone file shares its folder with anything, but the folder of a sharded checkpoint is the checkpoint.
    const bool ownsFolder = std::ranges::count(source.files, false, &File::isBorrowed) > 1 || !source.tag.empty();
    return ownsFolder &&
           std::ranges::any_of(folders, [&](const Location& folder) { return destination.isWithin(folder); });
}

/// One level of an output, which need not be on disk.
struct OutputFolder {
    explicit OutputFolder(const std::vector<fs::path>& files) {
        for (const fs::path& file : files) {
            const fs::path first = *file.begin();
            if (first == file) {
                listing.files.emplace(file, file);
            } else {
                listing.folders.insert(first);
                filesIn[first].push_back(file.lexically_relative(first));
            }
        }
    }

    Listing listing;
    std::map<std::string, std::vector<fs::path>> filesIn;
};

void appendUnder(const std::string& name, const std::vector<fs::path>& paths, std::vector<fs::path>& to) {
    for (const fs::path& path : paths)
        to.push_back(path.empty() ? fs::path(name) : name / path);
}

/// The markers only name folders, so they can follow the one entry that holds the checkpoint.
bool isOneExchange(const Replacement& plan) {
    const auto isMarker = [](const fs::path& path) { return isTagMarker(path.native()); };
    const auto isReplaced = [&](const fs::path& path) { return std::ranges::count(plan.installed, path) > 0; };
    return std::ranges::count_if(plan.installed, std::not_fn(isMarker)) == 1 &&
           std::ranges::all_of(plan.withdrawn, isReplaced);
}

Replacement planReplacement(const Location& destination, const std::vector<fs::path>& files,
                            std::optional<Index> step) {
    const OutputFolder fresh(files);
    Listing old = Listing::of(destination);
    // A listing also has the files in FSDP's two folders, which are planned with those folders.
    std::erase_if(old.files, [](const auto& file) { return file.first.find('/') != std::string::npos; });
    const auto isThere = [&](const std::string& name) { return old.has(name) || old.folders.contains(name); };
    // A link to a folder is replaced as a file is, so that nothing is written through it.
    std::set<std::string> ownFolders;
    for (const FolderEntry& entry : destination.list())
        if (entry.isFolder && !entry.isLink)
            ownFolders.insert(entry.name);
    const std::set<std::string> stale = staleMembers(old, fresh.listing, step);
    std::multimap<int, std::pair<std::string, Replacement>> entries;
    std::size_t gone = 0;
    const auto add = [&](const std::string& name, bool isNewFolder, Replacement entry) {
        gone += entry.total && !entry.withdrawn.empty() ? 1 : 0;
        entries.emplace(precedenceOf(name, isNewFolder), std::pair(name, std::move(entry)));
    };
    const auto asUnit = [&](const std::string& name, std::vector<fs::path> staleInside = {}) {
        return Replacement{std::vector<fs::path>(isThere(name) ? 1 : 0), {fs::path()}, std::move(staleInside)};
    };
    for (const std::string& name : stale)
        add(name, old.folders.contains(name), {.withdrawn = {fs::path()}, .stale = {fs::path()}});
    for (const auto& [name, path] : fresh.listing.files) {
        if (ownFolders.contains(name))
            refuse(
                "{} is a folder, and the output has a file of that name; move it away, or choose another destination",
                (destination / name).string());
        add(name, false, asUnit(name));
    }
    for (const auto& [name, inside] : fresh.filesIn) {
        Replacement inner;
        if (ownFolders.contains(name) && !isTensorFolder(fresh.listing, name))
            inner = planReplacement(destination / name, inside, step);
        add(name, true, inner.total ? asUnit(name, inner.stale) : inner);
    }

    Replacement plan{.total = gone == old.files.size() + old.folders.size()};
    for (const auto& [precedence, entry] : entries) {
        appendUnder(entry.first, entry.second.installed, plan.installed);
        appendUnder(entry.first, entry.second.stale, plan.stale);
    }
    for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry)
        appendUnder(entry->second.first, entry->second.second.withdrawn, plan.withdrawn);
    plan.isOneExchange = isOneExchange(plan);
    return plan;
}

} // namespace

Location resolvedDestination(const Location& destination) {
    if (destination.empty())
        refuse("no destination is given");
    return destination.resolved();
}

std::vector<Finding> destinationObstacles(const Layout& source, const Location& destination, Index bytes, bool force) {
    const Location place = resolvedDestination(destination);
    if (touchesSource(source, place))
        return {
            {.code = "destination_in_source",
             .message = fmt::format("{} is inside the source, or holds it; a source is never changed", place.string()),
             .advice = "Choose another destination."}};
    return place.store().obstaclesAt(place, bytes, force);
}

ReplacementRule replacingCheckpoint(std::optional<Index> step) {
    return [step](const Location& destination, const std::vector<fs::path>& files) {
        return planReplacement(destination, files, step);
    };
}

std::vector<std::string> entriesDeletedBy(const Plan& plan, const Location& destination) {
    const Layout& output = plan.target().layout;
    std::vector<fs::path> files;
    for (const Plan* each : plan.withOthers())
        for (const File& file : each->target().layout.files)
            files.emplace_back(file.name);
    std::vector<std::string> deleted;
    if (destination.isFolder())
        for (const fs::path& stale : planReplacement(destination, files, output.state.step).stale)
            deleted.push_back(stale);
    std::ranges::sort(deleted, naturalLess);
    return deleted;
}

} // namespace shardscope
