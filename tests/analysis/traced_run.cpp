#include "tests/analysis/traced_run.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <set>

namespace shardscope::testing {
namespace {

const std::set<long> writingCalls{SYS_pwrite64, SYS_pwritev, SYS_copy_file_range};
const std::set<long> otherChangingCalls{
    SYS_mkdirat, SYS_unlinkat, SYS_renameat2, SYS_fsync,  SYS_fdatasync, SYS_ftruncate, SYS_fallocate, SYS_exit_group,
#ifdef SYS_rename
    SYS_mkdir,   SYS_unlink,   SYS_rmdir,     SYS_rename, SYS_renameat,
#endif
};

void setLimit(int resource, std::optional<Index> most) {
    const rlimit limit{static_cast<rlim_t>(most.value_or(0)), static_cast<rlim_t>(most.value_or(0))};
    if (most)
        ::setrlimit(resource, &limit);
}

/// The C library uses renameat2 only when it is given a flag.
void refuseToExchangeNames() {
    std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_renameat2, 0, 1),
                                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
                                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
    const sock_fprog program{rules.size(), rules.data()};
    ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

} // namespace

TracedRun::TracedRun(const std::vector<std::string>& arguments, fs::path log, Limits limits) : m_log(std::move(log)) {
    const fs::path program = programPath();
    std::vector<const char*> words{program.c_str()};
    for (const std::string& argument : arguments)
        words.push_back(argument.c_str());
    words.push_back(nullptr);
    m_pid = ::fork();
    if (m_pid == 0) {
        cpu_set_t core{};
        CPU_SET(::sched_getcpu(), &core);
        ::sched_setaffinity(0, sizeof core, &core);
        const int output = ::open(m_log.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
        ::dup2(output, STDOUT_FILENO);
        ::dup2(output, STDERR_FILENO);
        setLimit(RLIMIT_NOFILE, limits.openFiles);
        setLimit(RLIMIT_FSIZE, limits.fileBytes);
        if (limits.cannotExchangeNames)
            refuseToExchangeNames();
        std::signal(SIGINT, SIG_DFL);
        // The leak checker is a tracer too, and a process has only one.
        ::setenv("LSAN_OPTIONS", "detect_leaks=0", 1);
        if (::ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) == 0)
            ::execv(program.c_str(), const_cast<char**>(words.data()));
        ::_exit(127);
    }
    int status = 0;
    if (::waitpid(m_pid, &status, 0) != m_pid || !WIFSTOPPED(status))
        fail("cannot trace {}", program.string());
    ::ptrace(PTRACE_SETOPTIONS, m_pid, nullptr, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL);
}

TracedRun::~TracedRun() {
    if (!m_status) {
        signal(SIGKILL);
        ::waitpid(m_pid, nullptr, 0);
    }
}

bool TracedRun::runUntil(const std::function<bool(long)>& stopsAt) {
    for (long pending = 0; !m_status;) {
        ::ptrace(stopsAt ? PTRACE_SYSCALL : PTRACE_CONT, m_pid, nullptr, std::exchange(pending, 0));
        int status = 0;
        ::waitpid(m_pid, &status, 0);
        __ptrace_syscall_info call{};
        if (!WIFSTOPPED(status))
            m_status = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
        else if (WSTOPSIG(status) != (SIGTRAP | 0x80))
            pending = WSTOPSIG(status);
        else if (::ptrace(PTRACE_GET_SYSCALL_INFO, m_pid, sizeof call, &call) > 0 &&
                 call.op == PTRACE_SYSCALL_INFO_ENTRY && stopsAt(static_cast<long>(call.entry.nr)))
            return true;
    }
    return false;
}

bool TracedRun::nextChange() {
    return runUntil([](long call) { return writingCalls.contains(call) || otherChangingCalls.contains(call); });
}

bool TracedRun::nextWrite() {
    return runUntil([](long call) { return writingCalls.contains(call); });
}

void TracedRun::signal(int number) const {
    ::kill(m_pid, number);
}

Outcome TracedRun::finish() {
    runUntil({});
    return {*m_status, "", readFile(m_log)};
}

} // namespace shardscope::testing
