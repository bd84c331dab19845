#include "engine/runs/folder/run_folder.h"

#include "engine/runs/config/config_reader.h"
#include "engine/support/text.h"

#include <sys/stat.h>
#include <unistd.h>

namespace shardscope {
namespace {

std::optional<ProcessId> processIn(const fs::path& file) {
    if (!fs::exists(file))
        return std::nullopt;
    return fromJson<ProcessId>(readJson(file));
}

/// The words are separated by null bytes, as an argument may hold any other byte.
void writeCommands(const fs::path& path, const fs::path& run, const AttemptCommands& commands) {
    std::vector<std::string> fields{run, commands.onAlert, commands.folder};
    fields.insert(fields.end(), commands.words.begin(), commands.words.end());
    if (std::ranges::any_of(fields, [](const std::string& field) { return field.find('\0') != field.npos; }))
        refuse("a command cannot hold a null character");
    ::mknod(path.c_str(), S_IFREG | S_IRUSR | S_IWUSR, 0);
    FileHandle file = FileHandle::openToWrite(path);
    fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
    file.writeAt(0, join(fields, {"\0", 1}));
    file.close();
}

} // namespace

RunConfig configOf(const Attempt& attempt) {
    CheckedConfig checked = checkConfig(attempt.config, attempt.ranks, attempt.device);
    refuseErrors(checked.findings);
    return std::move(checked.config);
}

RunFolder::RunFolder(const fs::path& path) : m_path(fs::weakly_canonical(fs::absolute(path.empty() ? "." : path))) {
    if (!m_path.has_filename())
        m_path = m_path.parent_path();
}

fs::path RunFolder::eventFile(int attempt, int rank) const {
    return rankFile(attempt, rank, "jsonl");
}

fs::path RunFolder::heartbeatFile(int attempt, int rank) const {
    return rankFile(attempt, rank, "pulse");
}

fs::path RunFolder::rankFile(int attempt, int rank, std::string_view ending) const {
    return attemptFolder(attempt) / fmt::format("rank-{}.{}", rank, ending);
}

fs::path RunFolder::checkpointsOf(const Attempt& attempt) const {
    if (attempt.script && !attempt.script->checkpoints.empty())
        return attempt.script->checkpoints;
    // An attempt may fail before its script has told anything.
    for (int number = attempt.number; attempt.script && number > 0; --number)
        if (fs::exists(watchedFile(number))) {
            const std::string told = fromJson<WatchedScript>(readJson(watchedFile(number))).checkpoints;
            return told.empty() ? checkpoints() : fs::path(told);
        }
    return checkpoints();
}

fs::path RunFolder::checkpointToLoad(const Attempt& attempt) const {
    const fs::path resume = attempt.resume;
    return isObjectUrl(attempt.resume) ? fetchedFolder(attempt.number) / resume.filename() : resume;
}

CopyStatus RunFolder::copyStatus() const {
    return fs::exists(copyStatusFile()) ? fromJson<CopyStatus>(readJson(copyStatusFile())) : CopyStatus();
}

fs::path RunFolder::requestFile(int attempt, RunRequest request) const {
    return attemptFolder(attempt) / (nameOf(request) + ".request");
}

int RunFolder::attemptCount() const {
    int count = 0;
    std::error_code ignored;
    while (fs::exists(attemptFolder(count + 1) / "attempt.json", ignored))
        ++count;
    return count;
}

Attempt RunFolder::attempt(int number) const {
    const fs::path file = attemptFolder(number) / "attempt.json";
    const Json json = readJson(file);
    try {
        if (const Index version = json["version"].integer(); version != runFolderVersion)
            refuse("it has version {}, and this program reads version {}", version, runFolderVersion);
        Attempt attempt = fromJson<Attempt>(json);
        if (attempt.script && fs::exists(watchedFile(number))) {
            const WatchedScript& told = attempt.watched.emplace(fromJson<WatchedScript>(readJson(watchedFile(number))));
            attempt.ranks = told.ranks;
            attempt.device = told.onGpus ? DeviceChoice::Cuda : DeviceChoice::Cpu;
            attempt.config = told.config;
        }
        if (attempt.script && !attempt.config.isObject())
            attempt.config = Json::Object();
        if (attempt.number != number || attempt.ranks < 1 || attempt.ranks > maxRanks)
            refuse("it describes attempt {} on {} ranks", attempt.number, attempt.ranks);
        return attempt;
    } catch (const Error& error) {
        refuse("cannot use {}: {}", file.string(), error.what());
    }
}

std::optional<ProcessId> RunFolder::supervisor(int attempt) const {
    return processIn(supervisorFile(attempt));
}

std::optional<ProcessId> RunFolder::commandProcess(int attempt) const {
    return processIn(commandProcessFile(attempt));
}

AttemptCommands RunFolder::commandsOf(int attempt) const {
    const fs::path file = attemptFolder(attempt) / "commands";
    if (struct stat facts{}; ::stat(file.c_str(), &facts) != 0 || facts.st_uid != ::geteuid())
        return {};
    const std::vector<std::string> fields = split(readFile(file, 16 << 20), '\0');
    if (fields.size() < 3 || fields[0] != m_path)
        return {};
    return {fields[1], fields[2], {fields.begin() + 3, fields.end()}};
}

Attempt RunFolder::lastAttempt() const {
    const int count = attemptCount();
    if (count == 0)
        refuse("{} is not a run: {}", m_path.string(),
               fs::exists(m_path) ? "it has no attempts/1/attempt.json" : "there is no such folder");
    return attempt(count);
}

void RunFolder::addAttempt(const Attempt& attempt, const AttemptCommands& commands) const {
    // Renaming a folder onto one that holds something fails, also on NFS: that is the lock.
    const fs::path folder = attemptFolder(attempt.number);
    const fs::path partial = folder.parent_path() / fmt::format(".{}-{}.partial", hostName(), currentProcess().pid);
    std::error_code error;
    if (fs::create_directories(partial, error); error)
        refuse("cannot create {}: {}", m_path.string(), error.message());
    replaceFile(partial / "attempt.json", toText(toJson(attempt), true) + '\n');
    if (!commands.onAlert.empty() || !commands.words.empty())
        writeCommands(partial / "commands", m_path, commands);
    if (fs::rename(partial, folder, error); error) {
        fs::remove_all(partial);
        refuse("cannot start attempt {} in {}: another launch got there first", attempt.number, m_path.string());
    }
    if (!attempt.script)
        replaceFile(configFile(), toText(attempt.config, true) + '\n');
    fs::create_directories(checkpoints());
}

void RunFolder::request(int attempt, RunRequest request) const {
    FileHandle::openToWrite(requestFile(attempt, request)).close();
}

bool RunFolder::takeRequest(int attempt, RunRequest request) const {
    std::error_code ignored;
    return fs::remove(requestFile(attempt, request), ignored);
}

RunSpec specToResume(const fs::path& folder, const Attempt& last) {
    if (last.script)
        return {.out = folder.string(), .script = ScriptSpec()};
    return {.out = folder.string(),
            .ranks = last.ranks,
            .device = last.device,
            .resume = "",
            .hostfile = last.hostfile,
            .slurm = last.slurm};
}

} // namespace shardscope
