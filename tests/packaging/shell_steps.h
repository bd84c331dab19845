#pragma once

// Installing is done in a shell, and so is tested in one.

#include "tests/support/testing.h"

#define VERIFY_STATUS(outcome, expected)                                                                               \
    do {                                                                                                               \
        const Outcome& checked = (outcome);                                                                            \
        QVERIFY2(checked.status == (expected), (checked.errors + checked.output).c_str());                             \
    } while (false)

/// For tests that mount things. Nothing that they mount is seen outside, or outlives them.
#define MAIN_WITH_OWN_MOUNTS(Test)                                                                                     \
    int main(int argc, char** argv) {                                                                                  \
        if (!shardscope::testing::enterOwnMounts())                                                                    \
            return 77;                                                                                                 \
        const QCoreApplication application(argc, argv);                                                                \
        Test test;                                                                                                     \
        return QTest::qExec(&test, argc, argv);                                                                        \
    }

namespace shardscope::testing {

/// Runs a bash script, which stops at its first failure. The arguments are $1, $2 and so on.
Outcome shell(const std::string& script, const std::vector<std::string>& arguments = {});
/// What it printed. Throws if it fails.
std::string outputOf(const std::string& script, const std::vector<std::string>& arguments = {});

bool enterOwnMounts();

/// `mount OPTIONS... FOLDER`, for as long as it lives.
class Mount {
public:
    Mount(std::vector<std::string> options, fs::path folder);
    ~Mount();
    Mount(const Mount&) = delete;
    Mount& operator=(const Mount&) = delete;

    /// Makes the folder look empty.
    static std::unique_ptr<Mount> hide(const fs::path& folder);

private:
    fs::path m_folder;
};

fs::path checkoutFolder();
fs::path buildFolder();

/// Runs `PROGRAM demo` without a display, and throws unless it trained, merged and drew its pictures.
void requireDemoRuns(const std::string& program, const fs::path& out);

} // namespace shardscope::testing
