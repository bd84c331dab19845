// The usage is `shardscope-fuzz --target=NAME [CORPUS_FOLDER] [libFuzzer's options]`. An empty folder gets the seeds.

#include "tests/fuzz/targets.h"

using namespace shardscope;

namespace {
fuzz::Target chosen;

void plantSeeds(const fs::path& corpus) {
    fs::create_directories(corpus);
    int number = 0;
    for (const std::vector<std::string>& inputs : {chosen.seeds(), chosen.corpus()})
        for (const std::string& input : inputs)
            replaceFile(corpus / fmt::format("seed-{}", number++), input);
}
} // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
    const std::vector<std::string> arguments(*argv + 1, *argv + *argc);
    std::string names;
    for (const fuzz::Target& target : fuzz::allTargets()) {
        names += fmt::format(" {}", target.name);
        if (!arguments.empty() && arguments.front() == fmt::format("--target={}", target.name))
            chosen = target;
    }
    if (!chosen.parse) {
        fmt::print(stderr, "The first argument is --target=NAME, with one of:{}\n", names);
        std::exit(2);
    }
    if (arguments.size() > 1 && !arguments[1].starts_with('-') &&
        (!fs::exists(arguments[1]) || (fs::is_directory(arguments[1]) && fs::is_empty(arguments[1]))))
        plantSeeds(arguments[1]);
    return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
    chosen.run({data, size});
    return 0;
}
