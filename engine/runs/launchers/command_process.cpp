#include "engine/runs/launchers/command_process.h"

#include "engine/support/resource.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

namespace shardscope {

std::vector<Resource> startupResources();

namespace {

using Variables = std::vector<std::pair<std::string, std::string>>;

struct Pipe {
    Pipe() {
        if (::pipe2(ends.data(), O_CLOEXEC) != 0)
            fail("cannot make a pipe: {}", std::strerror(errno));
    }
    Pipe(const Pipe&) = delete;
    Pipe& operator=(const Pipe&) = delete;
    ~Pipe() {
        for (const int end : ends)
            ::close(end);
    }
    fs::path pathOf(std::size_t end) const { return fmt::format("/proc/self/fd/{}", ends[end]); }

    std::array<int, 2> ends{};
};

/// Python runs this folder's sitecustomize.py as it starts, which gives each rank its log. DeepSpeed passes PYTHONPATH
/// to other hosts but none of our variables, so the folder has those too.
void addPythonStartup(const fs::path& folder, Variables& variables) {
    if (folder.string().find(':') != std::string::npos)
        return;
    fs::create_directories(folder);
    Json::Object ours(variables.begin(), variables.end());
    ours.emplace_back("program", executablePath().string());
    replaceFile(folder / "variables.json", toText(std::move(ours)));
    replaceFile(folder / "sitecustomize.py", startupResources().front().content);
    const std::string path = environmentValue("PYTHONPATH");
    variables.emplace_back("PYTHONPATH", folder.string() + (path.empty() ? "" : ":" + path));
}

void writeAll(int descriptor, std::string_view bytes) {
    for (ssize_t written = 0; !bytes.empty(); bytes.remove_prefix(static_cast<std::size_t>(written)))
        if (written = TEMP_FAILURE_RETRY(::write(descriptor, bytes.data(), bytes.size())); written <= 0)
            return;
}

} // namespace

CommandProcess::CommandProcess(const RunFolder& run, const Attempt& attempt, const fs::path& resume,
                               std::optional<ProcessId> spared)
    : m_spared(std::move(spared)) {
    const AttemptCommands commands = run.commandsOf(attempt.number);
    if (commands.words.empty())
        refuse("the run has been moved or is another user's, so its command must be given again");
    Variables variables{{"SHARDSCOPE_RUN", run.path()},
                        {"SHARDSCOPE_ATTEMPT", std::to_string(attempt.number)},
                        {"SHARDSCOPE_CHECKPOINTS", run.checkpointsOf(attempt)}};
    ::unsetenv("SHARDSCOPE_RESUME");
    if (!resume.empty())
        variables.emplace_back("SHARDSCOPE_RESUME", resume);
    addPythonStartup(run.attemptFolder(attempt.number) / "python", variables);
    if (std::getenv("PYTHONUNBUFFERED") == nullptr)
        variables.emplace_back("PYTHONUNBUFFERED", "1");

    // The copier must not become our child, or it would count as one of the command's.
    ::prctl(PR_SET_CHILD_SUBREAPER, 0);
    const Pipe output;
    if (!ChildProcess({.arguments = {executablePath(), "copy-output", run.outputFile(attempt.number)},
                       .output = "/dev/null",
                       .input = output.pathOf(0)})
             .wait()
             .succeeded())
        fail("cannot start the process that keeps the command's output");
    // Launchers give their ranks sessions of their own, so only this keeps them in sight when a launcher is killed.
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
    m_command.emplace(ProcessOptions{.arguments = commands.words,
                                     .environment = std::move(variables),
                                     .output = output.pathOf(1),
                                     .ownSession = true,
                                     .folder = commands.folder});
}

CommandProcess::~CommandProcess() {
    for (int tries = 0; tries < 250 && signalAll(SIGKILL); ++tries)
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
    waitFor({});
}

std::optional<ExitStatus> CommandProcess::waitFor(std::chrono::milliseconds timeout) {
    const std::optional<ExitStatus> status = m_command->waitFor(timeout);
    // Adopted orphans would stay as zombies.
    for (siginfo_t child{};
         ::waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) == 0 && child.si_pid != 0 && child.si_pid != id().pid;
         child = {})
        ::waitpid(child.si_pid, nullptr, 0);
    return status;
}

void CommandProcess::signalGroup(int signal) const {
    if (livenessOf(id()) == Liveness::Alive)
        ::kill(-id().pid, signal);
}

bool CommandProcess::signalAll(int signal) const {
    std::vector<ProcessId> spared = m_spared ? descendantsOf(*m_spared) : std::vector<ProcessId>();
    if (m_spared)
        spared.push_back(*m_spared);
    bool any = false;
    for (const ProcessId& process : descendantsOf(currentProcess()))
        if (std::ranges::count(spared, process) == 0)
            any = signalProcess(process, signal) || any;
    return any;
}

void copyOutputInBackground(const fs::path& file, bool passOn) {
    if (const pid_t child = ::fork(); child != 0) {
        if (child < 0)
            fail("cannot start a process: {}", std::strerror(errno));
        return;
    }
    // It ends with its input, and so keeps the last words of a process that is told to stop.
    ::setsid();
    for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGUSR1, SIGUSR2})
        std::signal(signal, SIG_IGN);
    ::close(STDERR_FILENO);
    std::vector<char> buffer(64 << 10);
    const int log = ::open(file.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0666);
    for (ssize_t count = 0; (count = TEMP_FAILURE_RETRY(::read(STDIN_FILENO, buffer.data(), buffer.size()))) > 0;) {
        const std::string_view bytes(buffer.data(), static_cast<std::size_t>(count));
        writeAll(log, bytes);
        if (passOn)
            writeAll(STDOUT_FILENO, bytes);
    }
    ::_exit(0);
}

} // namespace shardscope
