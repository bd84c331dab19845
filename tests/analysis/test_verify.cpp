#include "engine/analysis/verify/verify.h"
#include "engine/containers/crc32.h"
#include "engine/formats/open.h"
#include "engine/support/process.h"
#include "engine/support/text.h"
#include "tests/fixtures/planting.h"

#include <cmath>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

std::string shard(int rank) {
    return fmt::format("bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt", rank);
}

const Finding* findingAbout(const std::vector<Finding>& findings, const std::string& file) {
    const auto found =
        std::ranges::find_if(findings, [&](const Finding& finding) { return finding.file.ends_with(file); });
    return found == findings.end() ? nullptr : &*found;
}

fs::path saveAs(const Scratch& scratch, const std::string& tag, int step) {
    fs::path folder = scratch.copy(zero2 / "global_step3", "saves/" + tag);
    restep(folder, step);
    return folder;
}

} // namespace

class TestVerify : public QObject {
    Q_OBJECT

private slots:
    void everyCaseIsWhole_data() { addEveryCase(); }
    void everyCaseIsWhole() {
        QFETCH(QString, name);
        const VerifyReply reply = ask(VerifyRequest{refOf(checkpointCase(name.toStdString())), true});
        QVERIFY2(reply.whole, textOf(reply.findings).c_str());
        QVERIFY(reply.checksumsChecked > 0 || (name.startsWith("ort") && reply.bytesRead > 0));
    }

    void everyFaultIsListed() {
        const Scratch scratch;
        const fs::path tag = scratch.copy(checkpointCase("zero1-fp32-dp12")) / "global_step3";
        const auto file = [](int rank) { return fmt::format("zero_pp_rank_{}_mp_rank_00_optim_states.pt", rank); };
        fs::copy_file(tag / file(0), tag / file(12));
        fs::remove(tag / file(1));
        fs::resize_file(tag / file(4), 0);
        fs::resize_file(tag / file(7), fs::file_size(tag / file(7)) / 2);
        replaceFile(tag / file(10),
                    "version https://git-lfs.github.com/spec/v1\noid sha256:" + std::string(64, 'a') + "\nsize 9000\n");
        for (const char* depth : {"--json", "--deep"}) {
            const Outcome outcome = runShardscope({"verify", tag, depth});
            QCOMPARE(outcome.status, 1);
            VERIFY_CONTAINS(outcome.output, "LFS");
        }
        const VerifyReply reply = ask(VerifyRequest{refOf(tag)});
        for (const int rank : {1, 4, 7, 10}) {
            const Finding* finding = findingAbout(reply.findings, file(rank));
            QVERIFY2(finding && finding->rank == rank && !finding->tensors.empty(), textOf(reply.findings).c_str());
        }
        QVERIFY2(findingAbout(reply.findings, file(12)), textOf(reply.findings).c_str());
    }

    void aLostTagIsAFinding() {
        const Scratch scratch;
        replaceFile(scratch.copy(zero2) / "latest", "global_step9");
        const Outcome outcome = runShardscope({"verify", scratch / "copy", "--json"});
        QCOMPARE(outcome.status, 1);
        QCOMPARE(outcome.json()["findings"].array().at(0)["code"].string(), "unreadable_checkpoint");
    }

    void aFlippedBitIsFoundOnlyByReading() {
        const Scratch scratch;
        const fs::path copy = scratch.copy(zero2);
        const PickReply pick = ask(PickRequest{{refOf(copy), "blocks.1.1.weight"}, {20, 3}});
        const PickedValue& place = *std::ranges::find(pick.values, "exp_avg_sq", &PickedValue::signal);
        flipBit(copy / "global_step3" / fs::path(place.file).filename(), *place.byteOffset + 1, 5);
        const Outcome shallow = runShardscope({"verify", copy});
        QCOMPARE(shallow.status, 0);
        VERIFY_CONTAINS(shallow.output, "Not examined:\n  the tensors' bytes");
        const VerifyReply reply = ask(VerifyRequest{refOf(copy), true});
        QVERIFY(!reply.whole);
        const Finding& finding = reply.findings.at(0);
        QCOMPARE(finding.code, "checksum_mismatch");
        QCOMPARE(finding.file, place.file);
        QCOMPARE(finding.tensors.at(0), "blocks.1.1.weight");
        VERIFY_CONTAINS(finding.message,
                        fmt::format("bit 5 of byte {}, in blocks.1.1.weight[20, 3]", *place.byteOffset + 1));
    }

    void bitsAreLocatedInLongRecords() {
        std::vector<std::byte> data(100'000, std::byte{7});
        const std::uint32_t recorded = crc32Of(data);
        for (const Index bit : {0, 1, 800'000 - 65'536, 800'000 - 65'537, 123'457, 799'999}) {
            data[bit / 8] ^= std::byte{1} << bit % 8;
            QCOMPARE(flippedBit(recorded, crc32Of(data), std::ssize(data)).value_or(-1), bit);
            data[bit / 8] ^= std::byte{1} << bit % 8;
        }
        data[5] = data[9] = std::byte{0};
        QVERIFY(!flippedBit(recorded, crc32Of(data), std::ssize(data)));
    }

    void filesWithoutChecksumsAreDeclared() {
        const VerifyReply reply = ask(VerifyRequest{refOf(zero2.parent_path() / "expected.safetensors"), true});
        QVERIFY(reply.whole && reply.bytesRead > 0);
        VERIFY_CONTAINS(join(reply.unexamined, "\n"), "no CRC");
    }

    void replicasAreCompared() {
        const Scratch scratch;
        const fs::path copy = scratch.copy(checkpointCase("3d-bf16-tp2-pp2-dp2"));
        plant(copy, "1.input_layernorm.weight", "master", {2, 3}, [](float value) { return value + 0.5F; }, 1);
        VERIFY_CONTAINS(textOf(ask(VerifyRequest{refOf(copy), true}).findings), "differ: by up to 0.5");
    }

    void nodeLocalFoldersOpenAsOne() {
        const Scratch scratch;
        const fs::path first = scratch.copy(zero2, "node0");
        scratch.copy(first / "global_step3" / shard(2), "node1/global_step3/" + shard(2));
        fs::remove(first / "global_step3" / shard(2));
        QCOMPARE(runShardscope({"verify", first}).status, 1);
        QCOMPARE(runShardscope({"verify", first, scratch / "node1", "--deep"}).status, 0);
        QCOMPARE(runShardscope({"latest", first}).status, 1);
        QCOMPARE(runShardscope({"latest", first, "--with", scratch / "node1"}).status, 0);
        QCOMPARE(runShardscope({"diff", first, zero2, "--with-a", scratch / "node1"}).status, 0);
    }

    void resumption_data() {
        QTest::addColumn<QString>("name");
        QTest::addColumn<QString>("job");
        QTest::addColumn<QString>("verdict");
        QTest::newRow("same") << "zero2-bf16-dp3" << "--dp=3 --zero-stage=2" << "as_is";
        QTest::newRow("more ranks") << "zero2-bf16-dp3" << "--dp=8" << "after_reshape";
        QTest::newRow("other stage") << "zero2-bf16-dp3" << "--zero-stage=3" << "after_reshape";
        QTest::newRow("no split rule") << "zero2-bf16-dp3" << "--tp=2" << "impossible";
        QTest::newRow("without ZeRO") << "zero0-fp32-dp2" << "--dp=5" << "as_is";
        QTest::newRow("DCP") << "dcp-fsdp2-dp3" << "--dp=5 --tp=2" << "as_is";
        QTest::newRow("experts") << "moe-zero2-bf16-dp4-ep2" << "--ep=4" << "after_reshape";
        QTest::newRow("experts do not divide") << "moe-zero2-bf16-dp4-ep2" << "--dp=3 --ep=3" << "impossible";
    }

    void resumption() {
        QFETCH(QString, name);
        QFETCH(QString, job);
        QFETCH(QString, verdict);
        std::vector<std::string> arguments = split(job.toStdString(), ' ');
        arguments.insert(arguments.begin(), {"verify", checkpointCase(name.toStdString()), "--json"});
        const Outcome outcome = runShardscope(arguments);
        QVERIFY2(outcome.json()["resume"]["verdict"].string() == verdict.toStdString(), outcome.output.c_str());
        QCOMPARE(outcome.status, verdict == "as_is" ? 0 : 1);
        QCOMPARE(outcome.json()["resume"]["command"].string().starts_with("shardscope reshape "),
                 verdict == "after_reshape");
    }

    void wrongUsageIsStatusTwo() {
        const Scratch scratch;
        for (const char* command : {"verify", "latest", "doctor"})
            QCOMPARE(runShardscope({command, scratch / "absent"}).status, 2);
        QCOMPARE(runShardscope({"verify", zero2, "--dp", "0"}).status, 2);
        QCOMPARE(runShardscope({"diff", zero2, scratch.path()}).status, 2);
        QCOMPARE(runShardscope({"diff", zero2, zero2, "--atol=-1"}).status, 2);
        const Outcome empty = runShardscope({"latest", scratch.path()});
        QCOMPARE(empty.status, 1);
        QCOMPARE(empty.output, "");
    }

    void latestPassesOverWhatIsNotWhole() {
        const Scratch scratch;
        saveAs(scratch, "global_step90", 90);
        const fs::path whole = saveAs(scratch, "global_step200", 200);
        const fs::path older = saveAs(scratch, "global_step100", 100);
        fs::remove(saveAs(scratch, "global_step300", 300) / shard(1));
        fs::resize_file(saveAs(scratch, "global_step1000", 1000) / "mp_rank_00_model_states.pt", 100);
        replaceFile(scratch / "saves/latest", "global_step300");
        const Outcome outcome = runShardscope({"latest", scratch / "saves"});
        QCOMPARE(outcome.status, 0);
        QCOMPARE(outcome.output, whole.string() + "\n");
        for (const std::string& part :
             {shard(1), std::string("global_step1000"), std::string("the tag global_step200")})
            VERIFY_CONTAINS(outcome.errors, part);

        plant(whole, "gain", "master", {0, 1}, [](float value) { return -value; });
        QCOMPARE(runShardscope({"latest", scratch / "saves", "--deep"}).output, older.string() + "\n");
        QCOMPARE(runShardscope({"latest", scratch / "saves", "--all", "--json"}).json()["checkpoints"].array().size(),
                 5U);
    }

    void latestGoesByStepsNotNames() {
        const Scratch scratch;
        const fs::path newest = saveAs(scratch, "slot0", 500);
        saveAs(scratch, "slot1", 400);
        QCOMPARE(ask(LatestRequest{scratch / "saves"}).path, newest.string());
        const fs::path best = saveAs(scratch, "best", 600);
        saveAs(scratch, "global_step550", 550);
        QCOMPARE(ask(LatestRequest{scratch / "saves"}).path, best.string());
    }

    void latestPrefersWhatCanResume() {
        const Scratch scratch;
        const fs::path resumable = saveAs(scratch, "checkpoint-100/global_step100", 100);
        const fs::path later = scratch.copy(zero2 / "global_step3", "later");
        restep(later, 200);
        QCOMPARE(runShardscope({"merge", later, scratch / "saves/checkpoint-200"}).status, 0);
        const Outcome outcome = runShardscope({"latest", scratch / "saves"});
        QCOMPARE(outcome.output, resumable.string() + "\n");
        VERIFY_CONTAINS(outcome.errors, "checkpoint-200: it holds weights alone");
    }

    void theDocumentedRestartScriptWorks() {
        const Scratch scratch;
        const std::string page = readFile(fs::path(SHARDSCOPE_SOURCE_DIR) / "docs/guides/check.md");
        const std::size_t start = page.find("#!/usr/bin/env bash");
        replaceFile(scratch / "restart.sh", page.substr(start, page.find("```", start) - start));
        const std::string path = programPath().parent_path().string() + ":" + std::getenv("PATH");
        const auto started = [&](const char* ranks) {
            fs::remove(scratch / "arguments");
            runAndCapture({{"bash", scratch / "restart.sh", scratch / "saves", ranks, "sh", "-c", "echo $2 > \"$0\"",
                            scratch / "arguments"},
                           {{"PATH", path}}},
                          std::chrono::minutes(2));
            return fs::exists(scratch / "arguments") ? std::string(trimmed(readFile(scratch / "arguments")))
                                                     : "not started";
        };
        QCOMPARE(started("3"), "");
        fs::remove(saveAs(scratch, "global_step300", 300) / shard(1));
        QCOMPARE(started("3"), "not started");
        const fs::path whole = saveAs(scratch, "global_step200", 200);
        QCOMPARE(started("3"), whole.string());
        const Layout resized = openCheckpoint(started("5"));
        QCOMPARE(resized.topology.dp, 5);
        QCOMPARE(*resized.state.step, 200);
    }

    void layoutsAndFormatsAreNoDifference() {
        const Scratch scratch;
        QCOMPARE(runShardscope({"reshape", zero2, scratch / "stage3", "--dp", "5", "--zero-stage", "3"}).status, 0);
        QCOMPARE(runShardscope({"merge", zero2, scratch / "all.safetensors", "--optimizer"}).status, 0);
        for (const char* other : {"stage3", "all.safetensors"}) {
            const Outcome outcome = runShardscope({"diff", zero2, scratch / other});
            QVERIFY2(outcome.status == 0, outcome.output.c_str());
            VERIFY_CONTAINS(outcome.output, "identical");
            VERIFY_CONTAINS(outcome.output, "note: A is deepspeed (dp 3");
        }
        // DeepSpeed's own converter wrote this one.
        const DiffReply reply =
            ask(DiffRequest{refOf(checkpointCase("3d-bf16-tp2-pp2-dp2")), refOf(checkpointCase("universal-from-3d"))});
        QVERIFY2(reply.identical, toText(toJson(reply)).c_str());
        QVERIFY(reply.tensorsCompared > 100);
    }

    void aWayThereAndBackIsNoDifference_data() {
        QTest::addColumn<QString>("name");
        QTest::addColumn<QString>("there");
        QTest::addColumn<QString>("back");
        QTest::newRow("stage") << "zero2-fp16-dp4" << "--zero-stage=3" << "--zero-stage=2";
        QTest::newRow("old release") << "v0.7-zero2-fp16-dp3" << "--dp=2" << "--dp=3";
        QTest::newRow("3D") << "3d-bf16-tp2-pp2-dp2" << "--tp=1" << "--tp=2";
        QTest::newRow("DCP") << "zero2-bf16-dp3" << "--format=dcp" << "--format=deepspeed";
        QTest::newRow("universal") << "zero2-bf16-dp3" << "--format=universal" << "--format=deepspeed";
        QTest::newRow("from DCP") << "dcp-fsdp2-dp3" << "--dp=2" << "--dp=3";
    }

    void aWayThereAndBackIsNoDifference() {
        QFETCH(QString, name);
        QFETCH(QString, there);
        QFETCH(QString, back);
        const Scratch scratch;
        const fs::path source = checkpointCase(name.toStdString());
        fs::path from = source;
        for (const QString& option : {there, back}) {
            const fs::path to = scratch / option.toStdString();
            QCOMPARE(runShardscope({"reshape", from, to, option.toStdString(), "--no-sync"}).status, 0);
            const Outcome outcome = runShardscope({"diff", source, to});
            QVERIFY2(outcome.status == 0, outcome.output.c_str());
            from = to;
        }
    }

    void aChangedKeyOfTheClientStateCounts() {
        const Scratch scratch;
        const fs::path copy = scratch.copy(zero2);
        editPickle(copy / "global_step3/mp_rank_00_model_states.pt", "must survive", "has  changed");
        const Outcome outcome = runShardscope({"diff", zero2, copy});
        QCOMPARE(outcome.status, 1);
        VERIFY_CONTAINS(outcome.output, "has  changed\" in B");
    }

    void everyReportNamesWhatItRead() {
        const Scratch scratch;
        saveAs(scratch, "global_step1", 1);
        const fs::path read = saveAs(scratch, "global_step2", 2);
        for (std::vector<std::string> command : std::vector<std::vector<std::string>>{{"inspect"},
                                                                                      {"inspect", "--stats"},
                                                                                      {"inspect", "--tensor", "gain"},
                                                                                      {"verify"},
                                                                                      {"diff", scratch / "saves"}}) {
            command.insert(command.begin() + 1, scratch / "saves");
            for (const bool json : {false, true}) {
                command.insert(command.end(), json ? 1 : 0, "--json");
                const Outcome outcome = runShardscope(command);
                QCOMPARE(outcome.status, 0);
                VERIFY_CONTAINS(outcome.output, read.string());
                VERIFY_CONTAINS(outcome.output, "several_checkpoints");
            }
        }
    }

    void aDifferenceIsLocatedAndTolerated() {
        const Scratch scratch;
        const fs::path copy = scratch.copy(zero2);
        plant(copy, "embed.weight", "exp_avg", {100, 101}, [](float value) { return value + 0.25F; });
        plant(copy, "embed.weight", "exp_avg", {7, 8}, [](float value) { return -value; });
        const DiffReply reply = ask(DiffRequest{refOf(zero2), refOf(copy)});
        QVERIFY(!reply.equal);
        QCOMPARE(reply.differences.size(), 1U);
        const TensorDifference& found = reply.differences.front();
        QCOMPARE(found.role, "exp_avg");
        QCOMPARE(found.differing, 2);
        QVERIFY(std::abs(found.maxAbsolute - 0.25) < 1e-6);
        QCOMPARE(found.maxAbsoluteAt, (Shape{8, 4}));
        QCOMPARE(found.maxRelative, 2);
        QCOMPARE(found.maxRelativeAt, (Shape{0, 7}));
        VERIFY_CONTAINS(runShardscope({"diff", zero2, copy}).output, "[8, 4]");
        QCOMPARE(runShardscope({"diff", zero2, copy, "--atol", "0.2"}).status, 1);
        QCOMPARE(runShardscope({"diff", zero2, copy, "--atol", "0.3"}).status, 0);
        QCOMPARE(runShardscope({"diff", zero2, copy, "--weights-only"}).status, 0);
        plant(copy, "gain", "master", {0, 1}, [](float) { return NAN; });
        QCOMPARE(runShardscope({"diff", zero2, copy, "--atol", "1e30"}).status, 1);
        QCOMPARE(runShardscope({"diff", copy, copy}).status, 0);
    }

    void integersThatNoFloatTellsApartDiffer() {
        const Scratch scratch;
        const fs::path copy = scratch.copy(zero2);
        flipBit(copy / "global_step3/mp_rank_00_model_states.pt",
                *ask(PickRequest{{refOf(copy), "seen"}, {1}}).values.at(0).byteOffset, 0);
        const DiffReply reply = ask(DiffRequest{refOf(zero2), refOf(copy)});
        QCOMPARE(reply.differences.at(0).maxAbsolute, 1);
        QCOMPARE(reply.differences.at(0).maxAbsoluteAt, Shape{1});
    }

    void namesStepsAndHyperparametersCount() {
        const Scratch scratch;
        QCOMPARE(runShardscope({"merge", zero2, scratch / "weights.safetensors", "--drop-tied"}).status, 0);
        const DiffReply names = ask(DiffRequest{refOf(zero2), refOf(scratch / "weights.safetensors")});
        QVERIFY(!names.equal && names.onlyInB.empty());
        VERIFY_CONTAINS(join(names.onlyInA, " "), "head.weight optimizer.exp_avg.embed.weight");

        const fs::path later = saveAs(scratch, "global_step4", 4);
        VERIFY_CONTAINS(runShardscope({"diff", zero2, later}).output, "step is 3 in A and 4 in B");
        const fs::path copy = scratch.copy(zero2);
        for (int rank = 0; rank < 3; ++rank)
            editPickle(copy / "global_step3" / shard(rank), "G\x3f\xb9\x99", "G\x3f\xc9\x99");
        const Outcome outcome = runShardscope({"diff", zero2, copy});
        QCOMPARE(outcome.status, 1);
        VERIFY_CONTAINS(outcome.output, "weight_decay is 0.1 in A and 0.2 in B");
        fs::remove(copy / "global_step3" / shard(1));
        VERIFY_CONTAINS(runShardscope({"diff", copy, copy}).errors, shard(1));
    }
};

TEST_CLASS(TestVerify)
#include "test_verify.moc"
