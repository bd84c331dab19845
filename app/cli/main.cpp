#include "app/cli/analysis_commands.h"
#include "app/cli/checkpoint_commands.h"
#include "app/cli/packaging_commands.h"
#include "app/cli/run_commands.h"
#include "app/cli/window_commands.h"

#include <sys/resource.h>

#include <csignal>

int main(int argc, char** argv) {
    using namespace shardscope::cli;
    // Thousands of shards work under any limit, but are opened less often under a high one.
    if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = std::max<rlim_t>(files.rlim_cur, std::min<rlim_t>(files.rlim_max, 1 << 16));
        ::setrlimit(RLIMIT_NOFILE, &files);
    }
    // A file that outgrows `ulimit -f` is then an error like a full disk, after which we clean up.
    std::signal(SIGXFSZ, SIG_IGN);
    std::vector<Command> commands{
        guiCommand(),  inspectCommand(),   mergeCommand(), reshapeCommand(), verifyCommand(),    latestCommand(),
        diffCommand(), doctorCommand(),    trainCommand(), statusCommand(),  saveCommand(),      stopCommand(),
        demoCommand(), superviseCommand(), serveCommand(), jobCommand(),     writeRankCommand(),
    };
    commands.insert(commands.end(), {completionCommand(commands), manualCommand(commands), portableCopyCommand()});
    return runCommandLine(commands, argc, argv);
}
