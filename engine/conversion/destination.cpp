// Where an output may go.

#include "engine/conversion/replacement.h"
#include "engine/conversion/staging.h"
#include "engine/formats/registry.h"
#include "engine/support/text.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <cstdlib>
#include <set>

namespace shardscope {
namespace {

bool isWithin(const fs::path& path, const fs::path& folder) {
    return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

bool isMountPoint(const fs::path& path) {
    struct statx facts = {};
    return ::statx(AT_FDCWD, path.c_str(), AT_SYMLINK_NOFOLLOW, 0, &facts) == 0 &&
           (facts.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
}

/// The output may be exchanged for the destination, which would pull the folder from under a shell.
bool holdsWorkplace(const fs::path& destination) {
    return std::ranges::any_of(std::array<const char*, 2>{".", std::getenv("HOME")}, [&](const char* folder) {
        std::error_code ignored;
        return folder && isWithin(fs::canonical(folder, ignored), destination);
    });
}

/// Whether writing there would replace a file of the source, or add one that its loader might pick up.
bool touchesSource(const Layout& source, const fs::path& destination) {
    for (const TagMarker& marker : tagMarkers())
        if (!source.tag.empty() && destination == source.folder.parent_path() / marker.file)
            return true;
    std::set<fs::path> folders;
    for (const File& file : source.files) {
        if (file.path.empty() || file.status == FileStatus::Missing)
            continue;
        const fs::path listed = resolvedDestination(file.path);
        if (isWithin(listed, destination) ||
            (fs::is_symlink(listed) && isWithin(fs::weakly_canonical(listed), destination)))
            return true;
        folders.insert(listed.parent_path());
    }
    // A lone file shares its folder with anything; the folder of a sharded checkpoint is the checkpoint.
    const bool ownsFolder = source.files.size() > 1 || !source.tag.empty();
    return ownsFolder &&
           std::ranges::any_of(folders, [&](const fs::path& folder) { return isWithin(destination, folder); });
}

} // namespace

fs::path resolvedDestination(const fs::path& destination) {
    if (destination.empty())
        refuse("no destination is given");
    fs::path path = fs::absolute(destination);
    if (!path.has_filename())
        path = path.parent_path();
    if (std::error_code ignored; path.filename() == "." || path.filename() == ".." || fs::is_directory(path, ignored))
        return fs::canonical(path);
    return fs::weakly_canonical(path.parent_path()) / path.filename();
}

std::vector<Finding> destinationObstacles(const Layout& source, const fs::path& destination, Index bytes, bool force) {
    const fs::path path = resolvedDestination(destination);
    if (touchesSource(source, path))
        return {
            {.code = "destination_in_source",
             .message = fmt::format("{} is inside the source, or holds it; a source is never changed", path.string()),
             .advice = "Choose another destination."}};
    if (fs::is_other(fs::status(path)))
        return {
            {.code = "destination_special",
             .message = fmt::format("{} is a device, pipe or socket, and the output is not a stream", path.string()),
             .advice = "Choose a file or folder."}};
    const std::string inside = fmt::format("Name a new one in it, such as {}.", (path / "out").string());
    if (isMountPoint(path))
        return {{.code = "destination_special",
                 .message = fmt::format("{} is a mount point, which the output cannot replace", path.string()),
                 .advice = inside}};
    if (holdsWorkplace(path) && isOccupied(path))
        return {{.code = "destination_special",
                 .message = fmt::format("{} is or holds your working or home folder, which the output cannot replace",
                                        path.string()),
                 .advice = inside}};
    std::vector<Finding> obstacles;
    if (!force && isOccupied(path))
        obstacles.push_back({.code = "destination_exists",
                             .message = fmt::format("{} exists", path.string()),
                             .advice = "Choose another destination, or give --force to replace the checkpoint there."});
    fs::path existing = path.parent_path();
    while (!fs::exists(existing))
        existing = existing.parent_path();
    // What a killed run left behind is removed first, so its space is not known to be short.
    const bool hasLeftovers = fs::exists(Staging::folderOf(path));
    const fs::space_info space = fs::space(existing);
    if (!hasLeftovers && space.capacity > 0 && std::cmp_less(space.available, bytes))
        obstacles.push_back(
            {.code = "disk_full",
             .message = fmt::format("no space: the output needs {}, and {} has {} free", formatBytes(bytes),
                                    existing.string(), formatBytes(static_cast<Index>(space.available)))});
    return obstacles;
}

std::vector<std::string> entriesLostBy(const Layout& output, const fs::path& destination) {
    std::vector<fs::path> files;
    for (const File& file : output.files)
        files.emplace_back(file.name);
    std::vector<std::string> lost;
    if (fs::is_directory(fs::symlink_status(destination)))
        for (const fs::path& stale : planReplacement(destination, files, output.state.step).stale)
            lost.push_back(stale);
    std::ranges::sort(lost, naturalLess);
    return lost;
}

} // namespace shardscope
