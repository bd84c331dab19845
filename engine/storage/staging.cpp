// .NAME.shardscope-partial/WRITER/             a writer's output, and the file `alive` that it keeps touching
// .NAME.shardscope-partial/publishing/WRITER/  the output of the one writer whose turn it is, and what it replaces
//
// A writer's folder is renamed before anyone else touches it. Should the writer be alive after all, its next rename
// fails, so a wrong guess about another host costs a run and never mixes two outputs.

#include "engine/storage/staging.h"

#include "engine/storage/writer_name.h"
#include "engine/support/text.h"

#include <fcntl.h>
#include <sys/stat.h>

namespace shardscope {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view suffix = ".shardscope-partial";
constexpr std::string_view turnName = "publishing";
constexpr std::string_view heartbeatName = "alive";
constexpr auto heartbeatInterval = 10s;
/// A writer on another host that is silent for so long is taken for dead. A turn holds up others, so it gets less.
constexpr auto writerPatience = 10min;
constexpr auto turnPatience = 1min;

/// No time is given, so that the file server's clock counts and not this host's.
void touch(const fs::path& file) {
    ::utimensat(AT_FDCWD, file.c_str(), nullptr, 0);
}

/// `heartbeat` belongs to `folder`'s writer, and `own` is our folder.
bool isAbandoned(const fs::path& folder, const fs::path& heartbeat, const fs::path& own,
                 std::chrono::minutes patience) {
    if (const Liveness liveness = livenessOfWriter(folder.filename()); liveness != Liveness::Unknown)
        return liveness == Liveness::Gone;
    std::error_code error;
    auto last = fs::last_write_time(heartbeat, error);
    if (error)
        last = fs::last_write_time(folder, error);
    return !error && fs::last_write_time(own / heartbeatName) - last > patience;
}

std::vector<fs::path> entriesOf(const fs::path& folder) {
    std::error_code missing;
    return {fs::directory_iterator(folder, missing), {}};
}

} // namespace

Staging::Staging(const fs::path& destination)
    : m_destination(Location(destination).resolved().key()), m_own(folderOf(m_destination) / newWriterName()),
      m_turn(m_own.parent_path() / turnName / m_own.filename()) {
    for (const fs::path& writer : entriesOf(m_own.parent_path()))
        if (livenessOfWriter(writer.filename()) == Liveness::Alive)
            refuse("another process is writing {}", m_destination.string());
    std::error_code error;
    // A writer that ends just now removes the shared folder.
    for (int attempt = 0; attempt < 3 && !fs::create_directories(m_own, error); ++attempt)
        std::this_thread::yield();
    if (error)
        refuse("cannot write in {}: {}", m_destination.parent_path().string(), error.message());
    try {
        FileHandle::openToWrite(m_own / heartbeatName).close();
        m_heartbeat = repeatEvery(heartbeatInterval, [heartbeat = m_own / heartbeatName] { touch(heartbeat); });
        settleAbandonedTurn();
        removeAbandoned();
    } catch (...) {
        removeOwn();
        throw;
    }
}

Staging::~Staging() {
    try {
        endTurn();
    } catch (const std::exception&) {
        // The turn stays on disk with the old checkpoint in it, for the next writer to settle.
    }
    removeOwn();
}

void Staging::commit(const ReplacementRule& replace, bool sync) {
    if (sync && fs::is_directory(output())) {
        for (const fs::directory_entry& entry : fs::recursive_directory_iterator(output()))
            if (entry.is_directory())
                syncPath(entry.path());
        syncPath(output());
    }
    takeTurn();
    if (!replace && isOccupied(m_destination))
        refuse("{} appeared while the output was being written", m_destination.string());
    replaceWithOutput(m_turn, m_destination, replace, sync);
    endTurn();
}

Json Staging::share(const std::vector<SharedFile>& files) {
    fs::create_directories(scratch().localPath());
    for (const SharedFile& file : m_shared = files)
        if (file.isCut)
            localStore().create(file.location, file.size)->close(false);
    return output().string();
}

void Staging::adopt(const std::vector<Json>&) {
    // A rank whose machine has its own folder of that name has written where nobody will look.
    for (const SharedFile& file : m_shared)
        if (openWhenVisible(file.location.localPath()).stamp().size != file.size)
            fail("{} does not have the {} bytes that its rank wrote", file.location.string(), file.size);
}

void Staging::removeAbandoned() const {
    for (const fs::path& writer : entriesOf(m_own.parent_path())) {
        if (writer.filename() == turnName || !isAbandoned(writer, writer / heartbeatName, m_own, writerPatience))
            continue;
        const fs::path taken = m_own / writer.filename();
        std::error_code ignored;
        fs::rename(writer, taken, ignored);
        fs::remove_all(taken, ignored);
    }
}

void Staging::takeTurn() const {
    const fs::path claim = m_own / "claim";
    std::error_code error;
    fs::create_directories(claim / m_own.filename());
    fs::rename(output(), claim / m_own.filename() / "output", error);
    // Writing makes the folders again after they were taken away, but not this file.
    if (!Location(m_own / heartbeatName).exists())
        fail("another writer took this one for dead and removed its unfinished {}; run it again",
             m_destination.string());
    if (error)
        fail("cannot write {}: {}", m_destination.string(), error.message());
    // Renaming a folder onto one that holds something fails on every file system.
    const auto deadline = std::chrono::steady_clock::now() + 2 * turnPatience;
    while (fs::rename(claim, m_turn.parent_path(), error), error) {
        if (error != std::errc::directory_not_empty && error != std::errc::file_exists)
            fail("cannot write {}: {}", m_destination.string(), error.message());
        if (std::chrono::steady_clock::now() > deadline)
            refuse("another process is writing {}", m_destination.string());
        if (!settleAbandonedTurn())
            std::this_thread::sleep_for(50ms);
    }
}

bool Staging::settleAbandonedTurn() const {
    for (const fs::path& turn : entriesOf(m_turn.parent_path())) {
        if (!isAbandoned(turn, m_own.parent_path() / turn.filename() / heartbeatName, m_own, turnPatience))
            continue;
        std::error_code takenByAnother;
        if (fs::rename(turn, m_turn, takenByAnother); !takenByAnother) {
            endTurn();
            return true;
        }
    }
    return false;
}

void Staging::endTurn() const {
    if (!fs::exists(m_turn))
        return;
    settleReplacement(m_turn, m_destination);
    // Deleting the old checkpoint takes long, and need not hold up the next writer.
    const fs::path replaced = m_own / "replaced";
    std::error_code ignored;
    fs::create_directories(m_own);
    fs::remove_all(replaced, ignored);
    fs::rename(m_turn, replaced);
    fs::remove_all(replaced, ignored);
}

void Staging::removeOwn() {
    m_heartbeat = {};
    std::error_code ignored;
    fs::remove_all(m_own, ignored);
    // These go only if no other writer has anything in them.
    fs::remove(m_turn.parent_path(), ignored);
    fs::remove(m_own.parent_path(), ignored);
}

fs::path Staging::folderOf(const fs::path& destination) {
    return destination.parent_path() / fmt::format(".{}{}", destination.filename().string(), suffix);
}

bool Staging::contains(const fs::path& path) {
    return std::ranges::any_of(fs::weakly_canonical(fs::absolute(path)),
                               [](const fs::path& name) { return name.native().ends_with(suffix); });
}

} // namespace shardscope
