// An ordinary user runs the portable copy on a system that has BusyBox and not even a C library.

#include "tests/fixtures/shell_steps.h"

using namespace shardscope;
using namespace shardscope::testing;

class TestPortable : public QObject {
    Q_OBJECT
    Scratch m_root;
    std::vector<std::unique_ptr<Mount>> m_mounts;

    std::string inside(const std::string& script) const {
        return outputOf(R"(env -i HOME=/home PATH=/bin:/home/bin /usr/sbin/chroot "$@")",
                        {"--userspec=65534:65534", m_root.path(), "/bin/sh", "-ec", "cd; " + script});
    }

private slots:
    void initTestCase() {
        outputOf(R"(cd "$1"
                    mkdir -p bin dev home/bin tmp
                    cp /bin/busybox bin
                    for tool in sh readlink env cat; do ln -s busybox "bin/$tool"; done
                    touch dev/null
                    "$2" portable-copy "home/it's a: copy"
                    ln -s "../it's a: copy/shardscope" home/bin
                    cp -r "$3" home/saves
                    chown -R 65534 .)",
                 {m_root.path(), programPath(), checkpointCase("zero2-bf16-dp3")});
        m_mounts.push_back(std::make_unique<Mount>(std::vector<std::string>{"-t", "proc", "none"}, m_root / "proc"));
        m_mounts.push_back(
            std::make_unique<Mount>(std::vector<std::string>{"--bind", "/dev/null"}, m_root / "dev/null"));
    }

    void reshapesAsTheInstalledProgramDoes() {
        VERIFY_CONTAINS(inside("shardscope --version"), "program: /home/it's a: copy/shardscope (portable)");
        if (fs::exists(buildFolder() / "lib/shardscope-s3"))
            VERIFY_CONTAINS(inside("shardscope --version"), "object stores: s3://");
        inside("shardscope reshape saves inside --dp 5 --zero-stage 3");
        VERIFY_STATUS(
            runShardscope({"reshape", m_root / "home/saves", m_root / "outside", "--dp", "5", "--zero-stage", "3"}), 0);
        VERIFY_STATUS(shell(R"(diff -r "$1/home/inside" "$1/outside")", {m_root.path()}), 0);
    }

    void startsItselfAgainForAJob() {
        inside(R"(echo '{"version":1,"type":"request","id":1,"operation":"start_job","body":{"conversion":{"merge":)"
               R"({"source":{"path":"/home/saves"},"destination":"/home/merged.safetensors"}}}}' | shardscope serve)");
        QTRY_VERIFY_WITH_TIMEOUT(fs::exists(m_root / "home/merged.safetensors"), 60'000);
        inside("shardscope diff saves merged.safetensors --weights-only");
    }

    void itsChildrenGetTheUsersOwnLibraryPath() {
        replaceFile(m_root / "home/bin/shardscope-gui", "#!/bin/sh\necho \"path ${LD_LIBRARY_PATH-unset}\"\n");
        fs::permissions(m_root / "home/bin/shardscope-gui", fs::perms::all);
        QCOMPARE(inside("shardscope gui --screenshot x.png"), "path unset\n");
        // The user's libraries are for the user's programs, and the copy takes none of them.
        replaceFile(m_root / "home/libc.so.6", "not a library");
        QCOMPARE(inside("LD_LIBRARY_PATH=/home shardscope gui --screenshot x.png"), "path /home\n");
    }

    void copiesItself() {
        VERIFY_CONTAINS(inside("shardscope portable-copy again; again/shardscope --version"),
                        "/home/again/shardscope (portable)");
    }
};

TEST_CLASS_WITH(TestPortable, runWithOwnMounts<TestPortable>)
#include "test_portable.moc"
