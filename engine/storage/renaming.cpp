#include "engine/storage/staging.h"
#include "engine/support/text.h"

#include <fcntl.h>

#include <cstdio>
#include <set>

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

/// Returns false where the file system cannot do it in one step: NFS and Lustre do not exchange folders.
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

Replacement planFor(const fs::path& output, const fs::path& destination, const ReplacementRule& rule) {
    Replacement entire{.withdrawn = {fs::path()}, .installed = {fs::path()}, .isOneExchange = true};
    if (!isFolder(destination) || fs::is_empty(destination))
        return entire;
    if (!isFolder(output))
        refuse("{} is a folder, and one file would replace it", destination.string());
    std::vector<fs::path> files;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(output))
        if (!entry.is_directory())
            files.push_back(entry.path().lexically_relative(output));
    Replacement plan = rule(destination, files);
    if (plan.total && !plan.isOneExchange)
        return entire;
    return plan;
}

} // namespace

void replaceWithOutput(const fs::path& work, const fs::path& destination, const ReplacementRule& rule, bool sync) {
    const fs::path output = work / "output";
    const Replacement plan = planFor(output, destination, rule);
    const fs::path& first = plan.installed.front();
    if (plan.isOneExchange && exchange(within(output, first), within(destination, first))) {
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
