#include "engine/checkpoint/staging.h"

#include "engine/checkpoint/formats/registry.h"
#include "engine/support/text.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

namespace shardscope {
namespace {

constexpr std::string_view suffix = ".shardscope-partial";

fs::path stagingFolderOf(const fs::path& destination) {
    return destination.parent_path() / fmt::format(".{}{}", destination.filename().string(), suffix);
}

bool isWithin(const fs::path& path, const fs::path& folder) {
    return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

/// An empty folder is no obstacle: people make one first.
bool isOccupied(const fs::path& path) {
    const fs::file_status status = fs::symlink_status(path);
    return fs::exists(status) && !(fs::is_directory(status) && fs::is_empty(path));
}

bool isMountPoint(const fs::path& path) {
    struct statx facts = {};
    return ::statx(AT_FDCWD, path.c_str(), AT_SYMLINK_NOFOLLOW, 0, &facts) == 0 &&
           (facts.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
}

/// `--force` on `.` or `~` means "write in here", and never "delete all this".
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
    if (path.filename() == "." || path.filename() == "..")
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
                 .message = fmt::format("{} is or holds your working or home folder, and replacing it would delete "
                                        "everything in it",
                                        path.string()),
                 .advice = inside}};
    std::vector<Finding> obstacles;
    if (!force && isOccupied(path))
        obstacles.push_back({.code = "destination_exists",
                             .message = fmt::format("{} exists", path.string()),
                             .advice = "Choose another destination, or replace all of it with --force."});
    fs::path existing = path.parent_path();
    while (!fs::exists(existing))
        existing = existing.parent_path();
    // What a killed run left behind is removed first, so its space is not known to be short.
    const bool hasLeftovers =
        fs::exists(stagingFolderOf(path) / "output") || fs::exists(stagingFolderOf(path) / "scratch");
    const fs::space_info space = fs::space(existing);
    if (!hasLeftovers && space.capacity > 0 && std::cmp_less(space.available, bytes))
        obstacles.push_back(
            {.code = "disk_full",
             .message = fmt::format("no space: the output needs {}, and {} has {} free", formatBytes(bytes),
                                    existing.string(), formatBytes(static_cast<Index>(space.available)))});
    return obstacles;
}

std::vector<std::string> entriesLostBy(const Layout& output, const fs::path& destination) {
    std::set<fs::path> written;
    for (const File& file : output.files)
        written.insert(*fs::path(file.name).begin());
    std::vector<std::string> lost;
    if (fs::is_directory(fs::symlink_status(destination)))
        for (const fs::directory_entry& entry : fs::directory_iterator(destination))
            if (!written.contains(entry.path().filename()))
                lost.push_back(entry.path().filename());
    std::ranges::sort(lost, naturalLess);
    return lost;
}

Staging::Staging(const fs::path& destination)
    : m_destination(resolvedDestination(destination)), m_folder(stagingFolderOf(m_destination)) {
    std::error_code error;
    fs::create_directories(m_folder, error);
    if (error)
        refuse("cannot write in {}: {}", m_destination.parent_path().string(), error.message());
    FileHandle lock = FileHandle::openToWrite(m_folder / "lock");
    // A lock on a file that its last holder has already removed protects nothing.
    const bool taken = ::flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (taken || !fs::exists(lock.path()) || stampOf(lock.path()).inode != lock.stamp().inode)
        refuse("another process is writing {}", m_destination.string());
    m_lock = std::move(lock);
    if (fs::exists(m_folder / "replaced") && !fs::exists(fs::symlink_status(m_destination)))
        fs::rename(m_folder / "replaced", m_destination);
    fs::remove_all(m_folder / "replaced");
    fs::remove_all(output());
    fs::remove_all(scratch());
}

Staging::~Staging() {
    std::error_code ignored;
    fs::remove_all(output(), ignored);
    fs::remove_all(scratch(), ignored);
    if (fs::exists(m_destination, ignored))
        fs::remove_all(m_folder / "replaced", ignored);
    fs::remove(m_folder / "lock", ignored);
    m_lock.reset();
    fs::remove(m_folder, ignored);
}

void Staging::publish(bool replace, bool sync) {
    if (sync && fs::is_directory(output())) {
        for (const fs::directory_entry& entry : fs::recursive_directory_iterator(output()))
            if (entry.is_directory())
                syncPath(entry.path());
        syncPath(output());
    }
    if (!replace && isOccupied(m_destination))
        refuse("{} appeared while the output was being written", m_destination.string());
    if (!fs::exists(fs::symlink_status(m_destination))) {
        fs::rename(output(), m_destination);
    } else if (::renameat2(AT_FDCWD, output().c_str(), AT_FDCWD, m_destination.c_str(), RENAME_EXCHANGE) != 0) {
        // NFS and Lustre cannot exchange. The next run puts the old one back if this one dies in between.
        fs::rename(m_destination, m_folder / "replaced");
        fs::rename(output(), m_destination);
    }
    if (sync)
        syncPath(m_destination.parent_path());
}

bool Staging::contains(const fs::path& path) {
    return std::ranges::any_of(fs::weakly_canonical(fs::absolute(path)),
                               [](const fs::path& name) { return name.native().ends_with(suffix); });
}

} // namespace shardscope
