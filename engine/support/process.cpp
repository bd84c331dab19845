#include "engine/support/process.h"

#include "engine/support/text.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <fstream>
#include <map>

namespace shardscope {
namespace {

struct ProcessState {
    bool running = false;
    int parent = 0;
    Index started = 0;
};

/// See proc(5). The name in field 2 may hold spaces and brackets, so fields are counted from its end.
std::optional<ProcessState> stateOf(int pid) {
    std::string text;
    std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), text, '\0');
    const std::size_t nameEnd = text.rfind(") ");
    if (nameEnd == std::string::npos)
        return std::nullopt;
    const std::vector<std::string> fields = split(text.substr(nameEnd + 2), ' ');
    if (fields.size() < 20)
        return std::nullopt;
    return ProcessState{fields[0] != "Z" && fields[0] != "X", static_cast<int>(parseIndex(fields[1]).value_or(0)),
                        parseIndex(fields[19]).value_or(0)};
}

bool isProgram(const fs::path& path) {
    std::error_code ignored;
    return fs::is_regular_file(path, ignored) && ::access(path.c_str(), X_OK) == 0;
}

std::vector<std::string> environmentWith(const std::vector<std::pair<std::string, std::string>>& additions) {
    std::vector<std::string> entries;
    for (char** entry = environ; *entry != nullptr; ++entry)
        entries.emplace_back(*entry);
    for (const auto& [name, value] : additions) {
        const std::string prefix = name + "=";
        std::erase_if(entries, [&](const std::string& entry) { return entry.starts_with(prefix); });
        entries.push_back(prefix + value);
    }
    return entries;
}

std::vector<char*> pointersTo(std::vector<std::string>& texts) {
    std::vector<char*> pointers;
    for (std::string& text : texts)
        pointers.push_back(text.data());
    pointers.push_back(nullptr);
    return pointers;
}

int spawn(const ProcessOptions& options) {
    std::vector<std::string> arguments = options.arguments;
    std::vector<std::string> environment = environmentWith(options.environment);
    const std::vector<char*> argv = pointersTo(arguments);
    const std::vector<char*> envp = pointersTo(environment);
    const std::string& program = arguments.at(0);

    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, options.input.c_str(), O_RDONLY, 0);
    if (!options.output.empty()) {
        ::posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, options.output.c_str(),
                                           O_WRONLY | O_CREAT | O_APPEND, 0666);
        ::posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    }
    if (!options.folder.empty())
        ::posix_spawn_file_actions_addchdir_np(&actions, options.folder.c_str());
    ::posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);

    // What we block or ignore is our own business: the child must still be stoppable.
    sigset_t blocked;
    sigset_t all;
    ::sigemptyset(&blocked);
    if (options.survivesTermination)
        ::sigaddset(&blocked, SIGTERM);
    ::sigfillset(&all);
    posix_spawnattr_t attributes;
    ::posix_spawnattr_init(&attributes);
    ::posix_spawnattr_setsigmask(&attributes, &blocked);
    ::posix_spawnattr_setsigdefault(&attributes, &all);
    ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF |
                                                (options.ownSession ? POSIX_SPAWN_SETSID : 0));

    pid_t pid = 0;
    const int error = ::posix_spawnp(&pid, program.c_str(), &actions, &attributes, argv.data(), envp.data());
    ::posix_spawnattr_destroy(&attributes);
    ::posix_spawn_file_actions_destroy(&actions);
    if (error != 0)
        refuse("cannot start {}: {}", program, std::strerror(error));
    return pid;
}

} // namespace

std::string hostName() {
    std::array<char, 256> name{};
    ::gethostname(name.data(), name.size() - 1);
    return name.data();
}

ProcessId identifyProcess(int pid) {
    return {hostName(), pid, stateOf(pid).value_or(ProcessState{}).started};
}

ProcessId currentProcess() {
    return identifyProcess(::getpid());
}

Liveness livenessOf(const ProcessId& process) {
    if (process.host != hostName())
        return Liveness::Unknown;
    const std::optional<ProcessState> state = stateOf(process.pid);
    return state && state->running && state->started == process.started ? Liveness::Alive : Liveness::Gone;
}

bool signalProcess(const ProcessId& process, int signal) {
    return livenessOf(process) == Liveness::Alive && ::kill(process.pid, signal) == 0;
}

std::vector<ProcessId> descendantsOf(const ProcessId& process) {
    if (livenessOf(process) != Liveness::Alive)
        return {};
    std::multimap<int, ProcessId> children;
    for (const fs::directory_entry& entry : fs::directory_iterator("/proc")) {
        const auto pid = static_cast<int>(parseIndex(entry.path().filename().string()).value_or(0));
        if (const auto state = pid > 0 ? stateOf(pid) : std::nullopt; state && state->running)
            children.emplace(state->parent, ProcessId{process.host, pid, state->started});
    }
    std::vector<ProcessId> found{process};
    for (std::size_t i = 0; i < found.size(); ++i)
        while (auto child = children.extract(found[i].pid))
            found.push_back(std::move(child.mapped()));
    found.erase(found.begin());
    return found;
}

std::string environmentValue(const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr ? value : "";
}

std::jthread repeatEvery(std::chrono::milliseconds interval, std::function<void()> action) {
    return std::jthread([interval, action = std::move(action)](const std::stop_token& stop) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any never;
        while (!never.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); }))
            action();
    });
}

std::optional<fs::path> findProgram(std::string_view name) {
    const char* path = std::getenv("PATH");
    for (const std::string& folder : split(path != nullptr ? path : "/usr/bin:/bin", ':'))
        if (const fs::path candidate = fs::path(folder) / name; isProgram(candidate))
            return fs::absolute(candidate);
    return std::nullopt;
}

std::optional<fs::path> findSiblingProgram(std::string_view name) {
    const fs::path beside = executablePath().parent_path() / name;
    return isProgram(beside) ? beside : findProgram(name);
}

std::string ExitStatus::description() const {
    return signal != 0 ? fmt::format("was killed by signal {} ({})", signal, ::strsignal(signal))
                       : fmt::format("exited with status {}", code);
}

ChildProcess::ChildProcess(const ProcessOptions& options) : m_id(identifyProcess(spawn(options))) {}

ChildProcess::~ChildProcess() {
    signal(SIGKILL);
    wait();
}

std::optional<ExitStatus> ChildProcess::collect(int flags) {
    int status = 0;
    const pid_t pid = m_status ? 0 : TEMP_FAILURE_RETRY(::waitpid(m_id.pid, &status, flags));
    if (pid < 0)
        m_status = ExitStatus{.code = -1};
    else if (pid > 0)
        m_status = WIFSIGNALED(status) ? ExitStatus{.signal = WTERMSIG(status)} : ExitStatus{WEXITSTATUS(status)};
    return m_status;
}

ExitStatus ChildProcess::wait() {
    return *collect(0);
}

std::optional<ExitStatus> ChildProcess::waitFor(std::chrono::milliseconds timeout) {
    using namespace std::chrono;
    const auto deadline = steady_clock::now() + timeout;
    while (!collect(WNOHANG) && steady_clock::now() < deadline)
        std::this_thread::sleep_for(std::min<steady_clock::duration>(25ms, deadline - steady_clock::now()));
    return m_status;
}

void ChildProcess::signal(int number) const {
    if (!m_status)
        ::kill(m_id.pid, number);
}

void ChildProcess::release() {
    if (m_status)
        return;
    m_status = ExitStatus{};
    std::thread([pid = m_id.pid] { TEMP_FAILURE_RETRY(::waitpid(pid, nullptr, 0)); }).detach();
}

ProcessId startDetached(ProcessOptions options) {
    options.ownSession = true;
    if (options.output.empty())
        options.output = "/dev/null";
    ChildProcess child(options);
    child.release();
    return child.id();
}

void becomeProgram(std::vector<std::string> words) {
    ::execvp(words.at(0).c_str(), pointersTo(words).data());
    refuse("cannot start {}: {}", words[0], std::strerror(errno));
}

CapturedOutput runAndCapture(ProcessOptions options, std::chrono::milliseconds timeout) {
    const std::unique_ptr<FILE, int (*)(FILE*)> file(std::tmpfile(), std::fclose);
    if (!file)
        fail("cannot make a temporary file: {}", std::strerror(errno));
    options.output = fmt::format("/proc/self/fd/{}", ::fileno(file.get()));
    const std::optional<ExitStatus> status = ChildProcess(options).waitFor(timeout);
    return {status, readFile(options.output)};
}

} // namespace shardscope
