#include "app/cli/checkpoint_commands.h"

#include <sys/resource.h>

int main(int argc, char** argv) {
    using namespace shardscope::cli;
    // Thousands of shards work under any limit, but are opened less often under a high one.
    if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = std::max<rlim_t>(files.rlim_cur, std::min<rlim_t>(files.rlim_max, 1 << 16));
        ::setrlimit(RLIMIT_NOFILE, &files);
    }
    const std::vector<Command> commands{
        inspectCommand(),
        mergeCommand(),
        reshapeCommand(),
    };
    return runCommandLine(commands, argc, argv);
}
