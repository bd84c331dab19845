#include "engine/runs/folder/run_folder.h"

#include "engine/runs/config/config_reader.h"

namespace shardscope {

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
    return attemptFolder(attempt) / fmt::format("rank-{}.jsonl", rank);
}

fs::path RunFolder::heartbeatFile(int attempt, int rank) const {
    return attemptFolder(attempt) / fmt::format("rank-{}.pulse", rank);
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
        if (attempt.number != number || attempt.ranks < 1 || attempt.ranks > maxRanks)
            refuse("it describes attempt {} on {} ranks", attempt.number, attempt.ranks);
        return attempt;
    } catch (const Error& error) {
        refuse("cannot use {}: {}", file.string(), error.what());
    }
}

std::optional<ProcessId> RunFolder::supervisor(int attempt) const {
    const fs::path file = supervisorFile(attempt);
    if (!fs::exists(file))
        return std::nullopt;
    return fromJson<ProcessId>(readJson(file));
}

Attempt RunFolder::lastAttempt() const {
    const int count = attemptCount();
    if (count == 0)
        refuse("{} is not a run: {}", m_path.string(),
               fs::exists(m_path) ? "it has no attempts/1/attempt.json" : "there is no such folder");
    return attempt(count);
}

void RunFolder::addAttempt(const Attempt& attempt) const {
    // Renaming a folder onto one that holds something fails, also on NFS: that is the lock.
    const fs::path folder = attemptFolder(attempt.number);
    const fs::path partial = folder.parent_path() / fmt::format(".{}-{}.partial", hostName(), currentProcess().pid);
    std::error_code error;
    if (fs::create_directories(partial, error); error)
        refuse("cannot create {}: {}", m_path.string(), error.message());
    replaceFile(partial / "attempt.json", toText(toJson(attempt), true) + '\n');
    if (fs::rename(partial, folder, error); error) {
        fs::remove_all(partial);
        refuse("cannot start attempt {} in {}: another launch got there first", attempt.number, m_path.string());
    }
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
    return {.out = folder.string(),
            .ranks = last.ranks,
            .device = last.device,
            .resume = "",
            .hostfile = last.hostfile,
            .slurm = last.slurm};
}

} // namespace shardscope
