// This test installs a clone of the last commit, as a user would, and runs the result once the clone is gone.

#include "tests/fixtures/shell_steps.h"

using namespace shardscope;
using namespace shardscope::testing;

class TestClone : public QObject {
    Q_OBJECT
    Scratch m_scratch;
    fs::path m_clone = m_scratch / "clone";

private slots:
    void initTestCase() {
        if (!fs::exists(checkoutFolder() / ".git"))
            QSKIP("the sources are no git checkout");
        fs::current_path(m_scratch.path());
        outputOf(R"(git clone --quiet --depth 1 "$1" "$2")", {"file://" + checkoutFolder().string(), m_clone});
    }

    void theInspectorNeedsNoLibtorchMpiOrCuda() {
        const fs::path prefix = m_scratch / "inspector";
        outputOf(
            R"(SHARDSCOPE_TRAINING=OFF SHARDSCOPE_TORCH_PYTHON=/bin/false SHARDSCOPE_CACHE=$3 "$1/dev" install "$2")",
            {m_clone, prefix, m_scratch / "cache"});
        QVERIFY(!fs::exists(m_scratch / "cache"));
        QCOMPARE(outputOf(R"(ls "$1/bin")", {prefix}), "shardscope\nshardscope-gui\n");
        // Neither configuring nor any command of the build has come near them.
        VERIFY_STATUS(shell(R"(grep -E '^(MPI_|CMAKE_CUDA_COMPILER:)' "$1/build/CMakeCache.txt")", {m_clone}), 1);
        VERIFY_STATUS(shell(R"(grep -E 'libtorch|openmpi|libmpi|nvcc|cudart' "$1/build/build.ninja")", {m_clone}), 1);
        outputOf(R"("$1/bin/shardscope" gui "$2" --view shards --screenshot shards.png)",
                 {prefix, checkpointCase("zero2-bf16-dp3")});
        QVERIFY(readFile("shards.png").starts_with("\x89PNG"));
    }

    void theDemoRunsWithTheCloneGone() {
        outputOf(R"("$1/dev" install "$2")", {m_clone, m_scratch / "first"});
        fs::remove_all(m_clone);
        fs::rename(m_scratch / "first", m_scratch / "it's moved");
        const auto noBuild = Mount::hide(buildFolder());
        const auto noCheckout = Mount::hide(checkoutFolder());
        requireDemoRuns(m_scratch / "it's moved/bin/shardscope", m_scratch / "demo");
    }
};

TEST_CLASS_WITH(TestClone, runWithOwnMounts<TestClone>)
#include "test_clone.moc"
