// `merge` and `reshape` run on several ranks of this machine. test_cluster.cpp has several hosts, and Slurm.

#include "engine/formats/open.h"
#include "engine/support/process.h"
#include "engine/support/text.h"
#include "tests/fixtures/conversions.h"
#include "tests/fixtures/planting.h"

#include <csignal>

using namespace shardscope;
using namespace shardscope::testing;
using namespace std::chrono_literals;

namespace {

using Words = std::vector<std::string>;

Outcome convert(const fs::path& source, const fs::path& destination, std::string_view command, const Words& more = {}) {
    Words words = split(command, ' ');
    words.insert(words.begin() + 1, {source, destination});
    words.insert(words.end(), more.begin(), more.end());
    return runShardscope(words);
}

} // namespace

class TestDistributedWrite : public QObject {
    Q_OBJECT

    Scratch m_inputs;
    fs::path m_large;
    std::unique_ptr<Scratch> m_outputs;
    QByteArray m_path = qgetenv("PATH");

    fs::path at(const fs::path& name) const { return *m_outputs / name; }

    /// The script runs in place of mpirun. It may call the real one as $mpirun.
    void replaceMpirun(const std::string& script) const {
        const fs::path standIn = m_inputs / "bin/mpirun.openmpi";
        fs::create_directories(standIn.parent_path());
        replaceFile(standIn,
                    fmt::format("#!/bin/bash\nmpirun={}\n{}\n", findProgram("mpirun").value().string(), script));
        fs::permissions(standIn, fs::perms::owner_all);
        qputenv("PATH", (standIn.parent_path().string() + ':').c_str() + m_path);
    }

private slots:
    void initTestCase() { m_large = writeLargeCheckpoint(m_inputs / "it's \"large\" $HOME"); }
    void init() { m_outputs = std::make_unique<Scratch>(); }
    void cleanup() { qputenv("PATH", m_path); }

    void givesTheSameBytes_data() {
        QTest::addColumn<QString>("name");
        QTest::addColumn<QString>("command");
        QTest::addColumn<QString>("destination");
        QTest::addColumn<int>("ranks");
        QTest::newRow("one safetensors file") << "" << "merge --optimizer" << "out.safetensors" << 3;
        QTest::newRow("one PyTorch file") << "" << "merge --optimizer --dtype bf16 --memory 256M" << "out.pt" << 5;
        QTest::newRow("Hugging Face shards") << "" << "merge --max-shard-size 2MB" << "out" << 3;
        QTest::newRow("another stage") << "" << "reshape --dp 2 --zero-stage 3" << "out" << 7;
        QTest::newRow("split tensors") << "" << "reshape --dp 1 --tp 4" << "out" << 3;
        QTest::newRow("universal") << "" << "reshape --format universal" << "out" << 5;
        QTest::newRow("DCP") << "" << "reshape --format dcp --dp 2" << "out" << 3;
        QTest::newRow("ONNX Runtime") << "" << "reshape --format ort --dp 2" << "out" << 3;
        QTest::newRow("a pipeline") << "3d-bf16-tp2-pp2-dp2" << "reshape --tp 4 --pp 1" << "out" << 2;
        QTest::newRow("experts") << "moe-zero2-bf16-dp4-ep2" << "reshape --ep 4 --max-group-size 400" << "out" << 3;
        QTest::newRow("more ranks than pages") << "dcp-fsdp2-dp3" << "merge" << "out.pt" << 4;
    }

    void givesTheSameBytes() {
        QFETCH(QString, name);
        QFETCH(QString, command);
        QFETCH(QString, destination);
        QFETCH(int, ranks);
        const fs::path source = name.isEmpty() ? m_large : checkpointCase(name.toStdString());
        const fs::path out = destination.toStdString();
        Words more = command.contains("--tp") && name.isEmpty() ? Words{"--rules", largeCheckpointRules} : Words{};
        const Outcome alone = convert(source, at("alone" / out), command.toStdString(), more);
        QVERIFY2(alone.status == 0, alone.errors.c_str());
        more.insert(more.end(), {"--ranks", std::to_string(ranks), "--json"});
        const Outcome shared = convert(source, at("shared" / out), command.toStdString(), more);
        QVERIFY2(shared.status == 0, shared.errors.c_str());
        QCOMPARE(shared.json()["ranks"].integer(), ranks);
        QVERIFY(contentsOf(at("shared")) == contentsOf(at("alone")));
    }

    void takesTheMeanOfReplicasAlike() {
        const fs::path source = at("split");
        QCOMPARE(convert(m_large, source, "reshape --tp 2", {"--rules", largeCheckpointRules}).status, 0);
        // Under this rule the two halves of each tensor are copies that differ.
        replaceFile(at("rules.json"), R"({"rules": [{"pattern": ".*", "split": "replicated"}]})");
        const auto merge = [&](const char* name, const std::string& flags) {
            return convert(source, at(name), "merge " + flags, {"--rules", fs::relative(at("rules.json"))});
        };
        VERIFY_CONTAINS(merge("refused.pt", "--ranks 2").errors, "--replicas");
        QVERIFY(!fs::exists(at("refused.pt")));
        QCOMPARE(merge("mean.safetensors", "--replicas mean").status, 0);
        QCOMPARE(merge("shared.safetensors", "--replicas mean --ranks 2").status, 0);
        QCOMPARE(merge("first.safetensors", "--replicas first --ranks 2").status, 0);
        QVERIFY(readFile(at("shared.safetensors")) == readFile(at("mean.safetensors")));
        QVERIFY(readFile(at("first.safetensors")) != readFile(at("mean.safetensors")));
    }

    void aFlippedBitIsFoundWhoeverReadsIt_data() {
        QTest::addColumn<double>("place");
        for (const double place : {0.01, 0.4, 0.6, 0.99})
            QTest::addRow("%.2f", place) << place;
    }

    void aFlippedBitIsFoundWhoeverReadsIt() {
        QFETCH(double, place);
        const Layout layout = openCheckpoint(m_outputs->copy(m_large));
        const File& file = layout.files.back();
        const Record& record = *std::ranges::max_element(file.records, {}, &Record::bytes);
        flipBit(file.location.localPath(),
                record.offset + static_cast<Index>(place * static_cast<double>(record.bytes)), 3);
        const Outcome outcome =
            convert(layout.folder.localPath(), at("new/out"), "reshape --dp 2 --zero-stage 3 --ranks 5");
        QCOMPARE(outcome.status, 1);
        VERIFY_CONTAINS(outcome.errors, "do not match their CRC");
        QVERIFY(fs::is_empty(at("new")));
    }

    void nothingIsPublishedUnlessAllSucceed_data() {
        QTest::addColumn<QString>("before");
        QTest::addColumn<QString>("message");
        QTest::newRow("killed") << "kill -KILL $$" << "exited with status 137";
        QTest::newRow("gone without a word") << "exit 0" << "Ranks that did not finish: 1.";
        QTest::newRow("a disk that takes no more") << "ulimit -f 100" << "rank 1 on";
    }

    void nothingIsPublishedUnlessAllSucceed() {
        QFETCH(QString, before);
        QFETCH(QString, message);
        replaceFile(at("out.pt"), "the old result");
        const std::string rank = "[ $OMPI_COMM_WORLD_RANK != 1 ] || " + before.toStdString() + "; exec \"$@\"";
        replaceMpirun("exec $mpirun \"${@:1:$#-3}\" sh -c " + shellQuoted(rank) + " rank \"${@: -3}\"");
        const Outcome outcome = convert(m_large, at("out.pt"), "merge --force --ranks 3");
        QCOMPARE(outcome.status, 1);
        VERIFY_CONTAINS(outcome.errors, message.toStdString());
        QVERIFY(contentsOf(m_outputs->path()) == (Contents{{"out.pt", "the old result"}}));
    }

    void aNewerCheckpointInTheQueueChangesNothing() {
        const fs::path saves = m_outputs->copy(m_large);
        QCOMPARE(convert(saves, at("alone.pt"), "merge").status, 0);
        const fs::path other = checkpointCase("zero2-bf16-dp3");
        replaceMpirun(fmt::format("cp -r {}/. {}; exec $mpirun \"$@\"", shellQuoted(other.string()),
                                  shellQuoted(saves.string())));
        QCOMPARE(convert(saves, at("shared.pt"), "merge --ranks 2").errors, "");
        QCOMPARE(readFile(saves / "latest"), readFile(other / "latest"));
        QVERIFY(readFile(at("shared.pt")) == readFile(at("alone.pt")));
    }

    void aSourceThatIsReplacedInTheQueueIsRefused() {
        const Layout layout = openCheckpoint(m_outputs->copy(m_large));
        replaceMpirun(fmt::format("touch -d tomorrow {}; exec $mpirun \"$@\"",
                                  shellQuoted(layout.files.back().location.localPath().string())));
        VERIFY_CONTAINS(convert(layout.folder.localPath(), at("out.pt"), "merge --ranks 2").errors,
                        "when the conversion was planned");
        QVERIFY(!fs::exists(at("out.pt")));
    }

    void anInterruptEndsTheRanksAndLeavesNothing() {
        replaceMpirun("exec $mpirun \"${@:1:$#-3}\" sleep 100");
        ChildProcess starter(
            {.arguments = {programPath(), "merge", m_large, at("out.pt"), "--ranks", "2"}, .output = m_inputs / "log"});
        QTRY_COMPARE_WITH_TIMEOUT(descendantsOf(starter.id()).size(), std::size_t{3}, 60000);
        const std::vector<ProcessId> started = descendantsOf(starter.id());
        starter.signal(SIGINT);
        QCOMPARE(starter.wait().code, 130);
        for (const ProcessId& process : started)
            QTRY_VERIFY(livenessOf(process) == Liveness::Gone);
        QVERIFY(fs::is_empty(m_outputs->path()));
    }

    void wrongOptionsAreRefusedInADryRun() {
        for (const auto& [flags, message] : {std::pair("--ranks 0", "1 to 4,096 ranks"),
                                             {"--nodes 2", "need --slurm"},
                                             {"--slurm --nodes 2 --ranks 3", "evenly"},
                                             {"--slurm --slurm-partition a;b", "no name of a Slurm partition"},
                                             {"--slurm --partition gpu", "--slurm-partition"},
                                             {"--slurm --hostfile hosts", "not both"},
                                             {"--hostfile absent", "absent"}}) {
            const Outcome outcome = convert(m_large, at("out"), std::string("reshape --dry-run ") + flags);
            QCOMPARE(outcome.status, 2);
            VERIFY_CONTAINS(outcome.errors, message);
        }
    }
};

TEST_CLASS(TestDistributedWrite)
#include "test_distributed_write.moc"
