#include "app/cli/command.h"

int main(int argc, char** argv) {
    using namespace shardscope::cli;
    const std::vector<Command> commands{};
    return runCommandLine(commands, argc, argv);
}
