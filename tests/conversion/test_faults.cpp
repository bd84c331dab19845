#include "engine/formats/open.h"
#include "engine/service/checkpoint_operations.h"
#include "tests/fixtures/conversions.h"
#include "tests/fixtures/planting.h"
#include "tests/fixtures/traced_run.h"

#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

Index entriesIn(const fs::path& folder) {
    return std::distance(fs::directory_iterator(folder), fs::directory_iterator());
}

/// Only this process and its children see this small file system.
class SmallDisk {
public:
    explicit SmallDisk(fs::path folder) : m_folder(std::move(folder)) {
        m_mounted = ::unshare(CLONE_NEWNS) == 0 && ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
                    ::mount("tmpfs", m_folder.c_str(), "tmpfs", 0, "size=1m") == 0;
    }
    ~SmallDisk() {
        if (m_mounted)
            ::umount(m_folder.c_str());
    }
    SmallDisk(const SmallDisk&) = delete;
    SmallDisk& operator=(const SmallDisk&) = delete;

    bool mounted() const { return m_mounted; }
    void fill() const { replaceFile(m_folder / "filler", std::string(fs::space(m_folder).available, 'x')); }
    void makeReadOnly() const { ::mount(nullptr, m_folder.c_str(), nullptr, MS_REMOUNT | MS_RDONLY, nullptr); }

private:
    fs::path m_folder;
    bool m_mounted = false;
};

} // namespace

class TestFaults : public QObject {
    Q_OBJECT

    std::optional<Scratch> m_scratch;
    fs::path m_source;
    fs::path m_outputs;
    fs::path m_destination;
    Contents m_sourceBefore;

    std::vector<std::string> reshape(const char* ranks = "2") const {
        return {"reshape", m_source, m_destination, "--dp", ranks, "--force"};
    }
    fs::path log() const { return *m_scratch / "log"; }
    fs::path lastShard() const { return m_source / "global_step3/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"; }

private slots:
    void init() {
        m_source = m_scratch.emplace().copy(checkpointCase("zero2-bf16-dp3"), "source");
        m_sourceBefore = contentsOf(m_source);
        m_outputs = *m_scratch / "outputs";
        m_destination = m_outputs / "new";
        fs::create_directory(m_outputs);
    }

    void cleanup() { QVERIFY(contentsOf(m_source) == m_sourceBefore); }

    void killedAtEveryPoint_data() {
        QTest::addColumn<bool>("merges");
        QTest::addColumn<bool>("replaces");
        QTest::newRow("reshape") << false << false;
        QTest::newRow("reshape over an old one") << false << true;
        QTest::newRow("merge over an old one") << true << true;
    }

    void killedAtEveryPoint() {
        QFETCH(bool, merges);
        QFETCH(bool, replaces);
        m_destination = m_outputs / (merges ? "new.safetensors" : "new");
        const auto write = [&](bool old) {
            if (merges)
                ask(MergeRequest{.source = refOf(m_source),
                                 .destination = m_destination,
                                 .optimizer = !old,
                                 .write = {.force = true, .sync = false}});
            else
                ask(ReshapeRequest{.source = refOf(m_source),
                                   .destination = m_destination,
                                   .dp = old ? 4 : 2,
                                   .write = {.force = true, .sync = false}});
            return contentsOf(m_destination);
        };
        const Contents wanted = write(false);
        fs::remove_all(m_destination);
        const Contents old = replaces ? write(true) : Contents();
        TracedRun run(merges ? std::vector<std::string>{"merge", m_source, m_destination, "--optimizer", "--force"}
                             : reshape(),
                      log());
        int before = 0;
        int after = 0;
        for (const fs::path& state : run.statesOf(m_outputs)) {
            fs::remove_all(m_outputs);
            fs::rename(state, m_outputs);
            const Contents found = contentsOf(m_destination);
            QVERIFY2(found == old || found == wanted, state.filename().c_str());
            ++(found == wanted ? after : before);
            for (const fs::directory_entry& entry : fs::recursive_directory_iterator(m_outputs))
                if (!entry.path().string().starts_with(m_destination.string()))
                    QVERIFY2(!passesVerify(entry.path()), entry.path().c_str());
            if (found.empty())
                QCOMPARE(ask(LatestRequest{m_outputs}).path, "");
            QVERIFY(write(false) == wanted);
            QCOMPARE(entriesIn(m_outputs), 1);
        }
        QVERIFY2(before >= 4 && after >= 2,
                 fmt::format("{} points before the rename, {} after", before, after).c_str());
    }

    void interruptedLeavesNothing() {
        for (const int signal : {SIGINT, SIGTERM}) {
            TracedRun run(reshape(), log());
            QVERIFY(run.nextWrite());
            run.signal(signal);
            QCOMPARE(run.finish().status, 130);
            QCOMPARE(entriesIn(m_outputs), 0);
        }
    }

    void theDiskFillsUp() {
        const SmallDisk disk(m_outputs);
        if (!disk.mounted())
            QSKIP("mounting a small file system needs privileges");
        QCOMPARE(runShardscope(reshape("4")).status, 0);
        const Contents old = contentsOf(m_destination);
        TracedRun run(reshape(), log());
        QVERIFY(run.nextWrite() && run.nextWrite());
        disk.fill();
        const Outcome midway = run.finish();
        QVERIFY(midway.status > 0);
        VERIFY_CONTAINS(midway.errors, "No space left");
        VERIFY_CONTAINS(runShardscope(reshape()).errors, "pace");
        QVERIFY(contentsOf(m_destination) == old);
        fs::remove(m_outputs / "filler");
        QCOMPARE(entriesIn(m_outputs), 1);
        QCOMPARE(runShardscope(reshape()).status, 0);
    }

    void aFileOutgrowsItsLimit() {
        const Outcome outcome = TracedRun(reshape(), log(), {.fileBytes = 5000}).finish();
        QVERIFY2(outcome.status > 0, outcome.errors.c_str());
        VERIFY_CONTAINS(outcome.errors, "too large");
        QCOMPARE(entriesIn(m_outputs), 0);
    }

    void theDestinationIsReadOnly() {
        const SmallDisk disk(m_outputs);
        if (disk.mounted())
            disk.makeReadOnly();
        else if (::geteuid() != 0)
            fs::permissions(m_outputs, fs::perms::owner_write, fs::perm_options::remove);
        else
            QSKIP("root may write anywhere, and cannot mount here");
        const Outcome outcome = runShardscope(reshape());
        QCOMPARE(outcome.status, 2);
        VERIFY_CONTAINS(outcome.errors, "cannot write in " + m_outputs.string());
    }

    void theSourceChangesMidway_data() {
        QTest::addColumn<QString>("change");
        for (const char* change : {"vanishes", "is cut", "is rewritten", "is replaced"})
            QTest::newRow(change) << change;
    }

    void theSourceChangesMidway() {
        QFETCH(QString, change);
        fs::last_write_time(lastShard(), fs::last_write_time(lastShard()) - std::chrono::hours(1));
        TracedRun run(reshape(), log());
        QVERIFY(run.nextWrite());
        if (change == "vanishes")
            fs::remove(lastShard());
        else if (change == "is cut")
            fs::resize_file(lastShard(), 3000);
        else if (change == "is rewritten")
            FileHandle::openToWrite(lastShard()).writeAt(4000, "other");
        else
            replaceFile(lastShard(), readFile(lastShard()));
        m_sourceBefore = contentsOf(m_source);
        const Outcome outcome = run.finish();
        QCOMPARE(outcome.status, 1);
        VERIFY_CONTAINS(outcome.errors, lastShard().filename().string());
        QCOMPARE(entriesIn(m_outputs), 0);
    }

    void aFlippedBitIsNotCopiedUnderAFreshChecksum() {
        plant(m_source, "gain", "exp_avg", {0, 1}, [](float value) { return -value; });
        m_sourceBefore = contentsOf(m_source);
        const Outcome outcome = runShardscope(reshape());
        QCOMPARE(outcome.status, 1);
        VERIFY_CONTAINS(outcome.errors, "CRC");
        QCOMPARE(entriesIn(m_outputs), 0);
    }

    void theDestinationOverlapsTheSource() {
        fs::create_directory_symlink(m_source / "global_step3", m_outputs / "link");
        for (const fs::path& destination :
             {m_source, m_source / "", m_source / "global_step3", m_source / "global_step3/sub", m_source / "latest",
              m_source / "new", m_outputs / "link/sub", m_outputs / "../source", m_scratch->path()}) {
            const Outcome outcome = runShardscope({"reshape", m_source, destination, "--dp", "2", "--force"});
            QVERIFY2(outcome.status == 2, destination.c_str());
            VERIFY_CONTAINS(outcome.errors, "source");
        }
        QCOMPARE(runShardscope({"merge", m_source, lastShard(), "--force"}).status, 2);
        QCOMPARE(runShardscope({"merge", m_source, m_source / "latest", "--force"}).status, 2);
    }

    void aPipeIsNotReplaced() {
        QCOMPARE(::mkfifo(m_destination.c_str(), 0600), 0);
        VERIFY_CONTAINS(runShardscope(reshape()).errors, "pipe");
        QVERIFY(fs::is_fifo(m_destination));
    }

    void theWorkingFolderIsNotReplaced() {
        fs::create_directories(m_destination / "inner");
        const fs::path before = fs::current_path();
        fs::current_path(m_destination / "inner");
        const Outcome outcome = runShardscope(reshape());
        fs::current_path(before);
        QCOMPARE(outcome.status, 2);
        VERIFY_CONTAINS(outcome.errors, "working or home folder");
        QVERIFY(fs::exists(m_destination / "inner"));
    }

    void aMountPointIsRefusedBeforeTheWork() {
        fs::create_directory(m_destination);
        const SmallDisk disk(m_destination);
        if (!disk.mounted())
            QSKIP("needs the right to mount");
        const Outcome outcome = runShardscope({"reshape", m_source, m_destination, "--dp", "2", "--dry-run"});
        QCOMPARE(outcome.status, 1);
        VERIFY_CONTAINS(outcome.output, "mount point");
    }

    void aSecondWriterIsTurnedAway() {
        TracedRun first(reshape(), log());
        QVERIFY(first.nextWrite() && first.nextWrite());
        const Outcome second = runShardscope(reshape("4"));
        QCOMPARE(second.status, 2);
        VERIFY_CONTAINS(second.errors, "another process");
        QCOMPARE(first.finish().status, 0);
        QCOMPARE(openCheckpoint(m_destination).topology.dp, 2);
        QVERIFY(ask(DiffRequest{refOf(m_source), refOf(m_destination)}).identical);
    }

    void aDestinationThatAppearsIsKept() {
        TracedRun run({"reshape", m_source, m_destination, "--dp", "2"}, log());
        QVERIFY(run.nextWrite());
        fs::create_directory(m_destination);
        replaceFile(m_destination / "precious", "mine");
        QCOMPARE(run.finish().status, 2);
        QCOMPARE(readFile(m_destination / "precious"), "mine");
        QCOMPARE(entriesIn(m_outputs), 1);
    }

    void moreShardsThanOpenFiles() {
        const std::string back = m_outputs / "back";
        for (const std::vector<std::string>& command : std::vector<std::vector<std::string>>{
                 {"reshape", m_source, m_destination, "--dp", "1100", "--zero-stage", "3", "--no-sync"},
                 {"verify", m_destination, "--deep"},
                 {"doctor", m_destination},
                 {"reshape", m_destination, back, "--dp", "3", "--no-sync"},
                 {"diff", m_destination, back}}) {
            const Outcome outcome = TracedRun(command, log(), {.openFiles = 1024}).finish();
            QVERIFY2(outcome.status == 0, outcome.errors.c_str());
        }
        QCOMPARE(entriesIn(m_destination / "global_step3"), 2200);
    }
};

TEST_CLASS(TestFaults)
#include "test_faults.moc"
