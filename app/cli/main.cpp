#include "app/cli/commands.h"
#include "engine/runs/launch/preemption.h"
#include "engine/runs/launch/run_plan.h"
#include "engine/runs/launch/supervision.h"
#include "engine/runs/launchers/command_process.h"
#include "engine/service/distributed_writer.h"
#include "engine/service/serve/server.h"
#include "engine/storage/s3/object_store.h"
#include "engine/support/portable_copy.h"
#include "engine/support/ssh.h"

#include <sys/resource.h>

#include <csignal>

namespace shardscope::cli {
namespace {

/// Only the program itself starts these commands, each on one folder. `run` may return an exit status.
template <class Run>
Command hiddenCommand(const char* name, Run run) {
    const auto folder = std::make_shared<std::string>();
    return {name, "", {{"DIR", folder.get(), "The folder to work on"}}, [=]() -> int {
                if constexpr (std::is_void_v<decltype(run(*folder))>) {
                    run(*folder);
                    return 0;
                } else {
                    return run(*folder);
                }
            }};
}

bool supervisedRunFails(const fs::path& run) {
    return superviseDetached(RunFolder(run)).state == RunState::Failed;
}

void copyProgram(const fs::path& folder) {
    // The copy gets the libraries that are loaded. A build without the module just lacks it there too.
    s3::loadModule();
    writePortableCopy(folder);
}

void runEncoded(const std::string& word) {
    std::vector<std::string> words = decodeArguments(word);
    words.insert(words.begin(), executablePath());
    becomeProgram(std::move(words));
}

Command mpiDaemonCommand() {
    const auto words = std::make_shared<std::vector<std::string>>();
    return {"mpi-daemon", "", {{"[COMMAND]", Rest{words.get()}, "The daemon, after --"}}, [words] {
                return runMpiDaemon(*words);
            }};
}

Command copyOutputCommand() {
    const auto arguments = std::make_shared<std::pair<std::string, bool>>();
    return {"copy-output",
            "",
            {{"FILE", &arguments->first, "The log"}, {"--pass-on", &arguments->second, "Print it too"}},
            [arguments] {
                copyOutputInBackground(arguments->first, arguments->second);
                return 0;
            }};
}

} // namespace
} // namespace shardscope::cli

int main(int argc, char** argv) {
    using namespace shardscope;
    using namespace shardscope::cli;
    // Thousands of shards work under any limit, but are opened less often under a high one.
    if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = std::max<rlim_t>(files.rlim_cur, std::min<rlim_t>(files.rlim_max, 1 << 16));
        ::setrlimit(RLIMIT_NOFILE, &files);
    }
    // A file that outgrows `ulimit -f` is then an error like a full disk, after which we clean up.
    std::signal(SIGXFSZ, SIG_IGN);
    std::vector<Command> commands{
        guiCommand(),    inspectCommand(), mergeCommand(), reshapeCommand(), editCommand(),   averageCommand(),
        verifyCommand(), latestCommand(),  diffCommand(),  doctorCommand(),  repairCommand(), trainCommand(),
        runCommand(),    statusCommand(),  runsCommand(),  logsCommand(),    layersCommand(), saveCommand(),
        stopCommand(),   demoCommand(),    serveCommand()};
    commands.insert(commands.end(),
                    {completionCommand(commands), manualCommand(commands), hiddenCommand("job", runJob),
                     hiddenCommand("supervise", supervisedRunFails), hiddenCommand("write-rank", writeAsRank),
                     hiddenCommand("portable-copy", copyProgram),
                     hiddenCommand("on-alert", [](const fs::path& run) { followAlerts(RunFolder(run)); }),
                     hiddenCommand("over-ssh", runEncoded), mpiDaemonCommand(), copyOutputCommand()});
    return runCommandLine(commands, argc, argv);
}
