// Each folder's tests are one program, as in `analysis_tests test_verify [Qt Test's options and function names]`.

#include "tests/fixtures/testing.h"

namespace {

std::map<std::string, shardscope::testing::TestMain>& testsByFile() {
    static std::map<std::string, shardscope::testing::TestMain> tests;
    return tests;
}

} // namespace

shardscope::testing::TestFile::TestFile(const fs::path& file, TestMain run) {
    testsByFile()[file.stem()] = run;
}

int main(int argc, char** argv) {
    if (argc > 1 && testsByFile().contains(argv[1]))
        return testsByFile()[argv[1]](argc - 1, argv + 1);
    fmt::print(stderr, "The first argument is one of:\n");
    for (const auto& [name, run] : testsByFile())
        fmt::print(stderr, "  {}\n", name);
    return 2;
}
