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
            R"(export SHARDSCOPE_TRAINING=OFF SHARDSCOPE_S3=OFF SHARDSCOPE_TORCH_PYTHON=/bin/false SHARDSCOPE_CACHE=$3
            "$1/dev" install "$2")",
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

    void theWheelHoldsTheCommandAndItsLibraries() {
        // With the compiler, the flags and the folder of the clone's own build, ccache has every object.
        outputOf(R"(export CC=${CC:-cc} CXX=${CXX:-c++} CCACHE_BASEDIR=$1 CCACHE_NOHASHDIR=1
            export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
            export SHARDSCOPE_AWS_PREFIX=${SHARDSCOPE_PYTHON%/venv/*}/conda-build
            werror=$([ "$SHARDSCOPE_PRESET" = strict ] && echo ON || echo OFF)
            mv "$1/build" kept
            "$SHARDSCOPE_PYTHON" -m pip wheel --no-deps --no-build-isolation --no-index "$1" \
                --config-settings build-dir=build --config-settings cmake.define.SHARDSCOPE_WERROR=$werror \
                --config-settings cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache &&
                rm -r "$1/build" && mv kept "$1/build" && "$SHARDSCOPE_PYTHON" -m venv venv &&
                venv/bin/pip install --no-deps --no-index shardscope-*-py3-none-*.whl)",
                 {m_clone});
        const auto noClone = Mount::hide(m_clone);
        const std::string libraries = outputOf("ldd venv/lib/*/site-packages/shardscope/bin/shardscope", {});
        VERIFY_CONTAINS(libraries, "../lib/libre2");
        for (const char* heavy : {"Qt", "mpi", "torch"})
            QVERIFY2(libraries.find(heavy) == std::string::npos, heavy);
        VERIFY_CONTAINS(outputOf(R"(venv/bin/shardscope verify "$1")", {checkpointCase("zero2-bf16-dp3")}), "Whole");
        if (fs::exists(buildFolder() / "lib/shardscope-s3"))
            VERIFY_CONTAINS(outputOf("venv/bin/shardscope --version", {}), "object stores: s3://");
        // The test downloads nothing, so the package's dependencies are those of the tests' Python.
        QCOMPARE(outputOf(R"(PYTHONPATH=$(echo venv/lib/*/site-packages) "$SHARDSCOPE_PYTHON" \
                -c 'import shardscope, sys; print(shardscope.open(sys.argv[1]).step)' "$1")",
                          {checkpointCase("zero2-bf16-dp3")}),
                 "3\n");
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
