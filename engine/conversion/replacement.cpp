#include "engine/conversion/replacement.h"

#include "engine/formats/members.h"
#include "engine/support/text.h"

#include <fcntl.h>

#include <cstdio>

namespace shardscope {
namespace {

bool isThere(const fs::path& path) {
    return fs::exists(fs::symlink_status(path));
}

bool isFolder(const fs::path& path) {
    return fs::is_directory(fs::symlink_status(path));
}

fs::path within(const fs::path& folder, const fs::path& relative) {
    return relative.empty() ? folder : folder / relative;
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
        to.push_back(within(name, path));
}

/// The markers only name folders, so they can follow the one entry that holds the checkpoint.
bool isOneExchange(const Replacement& plan) {
    const auto isMarker = [](const fs::path& path) { return isTagMarker(path.native()); };
    const auto isReplaced = [&](const fs::path& path) { return std::ranges::count(plan.installed, path) > 0; };
    return std::ranges::count_if(plan.installed, std::not_fn(isMarker)) == 1 &&
           std::ranges::all_of(plan.withdrawn, isReplaced);
}

/// False where the file system cannot do it in one step: NFS and Lustre do not exchange folders.
bool exchange(const fs::path& fresh, const fs::path& old) {
    if (!isThere(old) || (isFolder(fresh) == isFolder(old) && (!isFolder(old) || fs::is_empty(old)))) {
        fs::rename(fresh, old);
        return true;
    }
    return ::renameat2(AT_FDCWD, fresh.c_str(), AT_FDCWD, old.c_str(), RENAME_EXCHANGE) == 0;
}

struct Move {
    fs::path from;
    fs::path to;
};

/// The renames of a replacement that takes several, kept on disk for whoever finds it cut short.
class Journal {
public:
    Journal(fs::path work, fs::path destination) : m_work(std::move(work)), m_destination(std::move(destination)) {}

    void write(const Replacement& plan) const {
        replaceFile(m_work / "withdrawn", textOf(plan.withdrawn));
        replaceFile(m_work / "installed", textOf(plan.installed));
        syncPath(m_work);
    }
    bool exists() const { return fs::exists(m_work / "installed"); }

    std::vector<Move> withdrawals() const {
        std::vector<Move> moves;
        for (const std::string& path : read("withdrawn"))
            moves.push_back({within(m_destination, path), m_work / fmt::format("old.{}", moves.size())});
        return moves;
    }
    std::vector<Move> installations() const {
        std::vector<Move> moves;
        for (const std::string& path : read("installed"))
            moves.push_back({within(m_work / "output", path), within(m_destination, path)});
        return moves;
    }

private:
    /// A name may hold any other byte.
    static constexpr char terminator = '\0';

    static std::string textOf(const std::vector<fs::path>& paths) {
        std::string text;
        for (const fs::path& path : paths)
            text += path.native() + terminator;
        return text;
    }
    std::vector<std::string> read(const char* name) const {
        std::vector<std::string> paths = split(readFile(m_work / name), terminator);
        paths.pop_back();
        return paths;
    }

    fs::path m_work;
    fs::path m_destination;
};

void perform(const std::vector<Move>& moves) {
    for (const Move& move : moves)
        fs::rename(move.from, move.to);
}

Replacement planFor(const fs::path& output, const fs::path& destination) {
    Replacement whole{.withdrawn = {fs::path()}, .installed = {fs::path()}};
    if (!isFolder(destination) || fs::is_empty(destination))
        return whole;
    if (!isFolder(output))
        refuse("{} is a folder, and one file would replace it", destination.string());
    std::vector<fs::path> files;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(output))
        if (!entry.is_directory())
            files.push_back(entry.path().lexically_relative(output));
    Replacement plan = planReplacement(destination, files, trainerStepIn(output));
    if (plan.total && !isOneExchange(plan))
        return whole;
    return plan;
}

} // namespace

Replacement planReplacement(const fs::path& destination, const std::vector<fs::path>& files,
                            std::optional<Index> step) {
    const OutputFolder fresh(files);
    const Listing old = Listing::of(destination);
    const std::set<std::string> stale = staleMembers(old, fresh.listing, step);
    std::multimap<int, std::pair<std::string, Replacement>> entries;
    std::size_t gone = 0;
    const auto add = [&](const std::string& name, bool isNewFolder, Replacement entry) {
        gone += entry.total && !entry.withdrawn.empty() ? 1 : 0;
        entries.emplace(precedenceOf(name, isNewFolder), std::pair(name, std::move(entry)));
    };
    const auto asUnit = [&](const std::string& name, std::vector<fs::path> staleInside = {}) {
        return Replacement{
            std::vector<fs::path>(isThere(destination / name) ? 1 : 0), {fs::path()}, std::move(staleInside)};
    };
    for (const std::string& name : stale)
        add(name, old.folders.contains(name), {.withdrawn = {fs::path()}, .stale = {fs::path()}});
    for (const auto& [name, path] : fresh.listing.files) {
        if (isFolder(destination / name))
            refuse(
                "{} is a folder, and the output has a file of that name; move it away, or choose another destination",
                (destination / name).string());
        add(name, false, asUnit(name));
    }
    for (const auto& [name, inside] : fresh.filesIn) {
        Replacement inner;
        if (isFolder(destination / name) && !isTensorFolder(fresh.listing, name))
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
    return plan;
}

void replaceWithOutput(const fs::path& work, const fs::path& destination, bool sync) {
    const fs::path output = work / "output";
    const Replacement plan = planFor(output, destination);
    const fs::path& first = plan.installed.front();
    if (isOneExchange(plan) && exchange(within(output, first), within(destination, first))) {
        for (const fs::path& marker : std::span(plan.installed).subspan(1))
            fs::rename(output / marker, destination / marker);
    } else {
        const Journal journal(work, destination);
        journal.write(plan);
        perform(journal.withdrawals());
        perform(journal.installations());
    }
    std::set<fs::path> folders;
    for (const fs::path& path : plan.installed)
        folders.insert(within(destination, path).parent_path());
    for (const fs::path& folder : sync ? folders : std::set<fs::path>())
        syncPath(folder);
}

void settleReplacement(const fs::path& work, const fs::path& destination) {
    const Journal journal(work, destination);
    if (!journal.exists())
        return;
    std::vector<Move> moves = journal.installations();
    const auto isDone = [](const Move& move) { return !isThere(move.from); };
    if (std::ranges::none_of(moves, isDone)) {
        moves = journal.withdrawals();
        std::ranges::reverse(moves);
        for (Move& move : moves)
            std::swap(move.from, move.to);
    }
    std::erase_if(moves, isDone);
    const auto hasRoom = [](const Move& move) {
        return isFolder(move.to.parent_path()) && !(isFolder(move.from) ? isOccupied(move.to) : isThere(move.to));
    };
    // Otherwise someone has written or removed a checkpoint there since, and these would be mixed into it.
    if (std::ranges::all_of(moves, hasRoom))
        perform(moves);
}

bool isOccupied(const fs::path& path) {
    return isThere(path) && !(isFolder(path) && fs::is_empty(path));
}

} // namespace shardscope
