#include "engine/runs/launch/preemption.h"

#include "engine/runs/launch/supervision.h"
#include "engine/runs/launchers/slurm.h"
#include "engine/runs/watch/status.h"

namespace shardscope {
namespace {

constexpr const char* runVariable = "SHARDSCOPE_GUARDED_RUN";

fs::path preemptedMark(const RunFolder& run, int attempt) {
    return run.attemptFolder(attempt) / "preempted";
}

} // namespace

ProcessOptions guardingDaemons(ProcessOptions mpirun, const RunFolder& run) {
    const std::string program = executablePath();
    // Open MPI cuts the agent at its spaces. Its releases 4 and 5 name the setting and the daemon differently.
    if (nodesOfSlurmJob() == 1 || program.find(' ') != std::string::npos)
        return mpirun;
    for (const auto& [setting, daemon] :
         {std::pair{"OMPI_MCA_orte_launch_agent", "orted"}, {"PRTE_MCA_prte_launch_agent", "prted"}}) {
        const std::string own = environmentValue(setting);
        mpirun.environment.emplace_back(setting,
                                        fmt::format("{} mpi-daemon -- {}", program, own.empty() ? daemon : own));
    }
    mpirun.environment.emplace_back(runVariable, run.path());
    return mpirun;
}

int runMpiDaemon(const std::vector<std::string>& words) {
    const SignalCatcher catcher;
    ChildProcess daemon({.arguments = words, .survivesTermination = true});
    while (SignalCatcher::lastSignal() == 0)
        if (const std::optional<ExitStatus> exit = daemon.waitFor(std::chrono::milliseconds(200)))
            return exit->asInShell();
    try {
        const RunFolder run(environmentValue(runVariable));
        const int attempt = run.lastAttempt().number;
        FileHandle::openToWrite(preemptedMark(run, attempt)).close();
        requestStop(run, attempt);
    } catch (const Error& error) {
        fmt::print(stderr, "shardscope: cannot ask the run to save: {}\n", error.what());
    }
    return daemon.wait().asInShell();
}

bool wasSignalled(const RunFolder& run, int attempt) {
    return SignalCatcher::lastSignal() != 0 || fs::exists(preemptedMark(run, attempt));
}

} // namespace shardscope
