// This program is installed as `shardscope-worker`. It finds this machine's libtorch and then executes the real worker,
// which holds no path of the machine that built it.

#include "app/worker/build_facts.h"
#include "app/worker/find_libtorch.h"
#include "engine/runs/folder/installed_worker.h"
#include "engine/support/process.h"
#include "engine/support/text.h"

#include <unistd.h>

using namespace shardscope;

namespace {

std::string libtorchPlace() {
    try {
        return "in " + findLibTorch().string();
    } catch (const Error& error) {
        return fmt::format("not found: {}", error.what());
    }
}

[[noreturn]] void becomeWorker(std::vector<std::string> words) {
    std::vector<std::string> folders = libraryFoldersOf(findLibTorch());
    if (const std::string others = environmentValue("LD_LIBRARY_PATH"); !others.empty())
        folders.emplace_back(others);
    ::setenv("LD_LIBRARY_PATH", join(folders, ":").c_str(), 1);
    words.at(0) = workerBehind(executablePath());
    becomeProgram(std::move(words));
}

} // namespace

int main(int argc, char** argv) {
    const std::string_view argument = argc == 2 ? argv[1] : "";
    try {
        if (argument == "--help")
            fmt::print("{}", workerUsage);
        else if (argument == "--version")
            fmt::print("{}", describeWorker(libtorchPlace()));
        else if (argument == "--libtorch")
            fmt::print("{}\n", findLibTorch().string());
        else
            becomeWorker({argv, argv + argc});
        return 0;
    } catch (const std::exception& error) {
        fmt::print(stderr, "shardscope-worker: {}\n", error.what());
        return 2;
    }
}
