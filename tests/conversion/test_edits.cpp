// These tests check what edits refuse, record and leave alone. In tests/interop, the real software judges their values.

#include "engine/messages/jobs.h"
#include "engine/support/process.h"
#include "engine/support/text.h"
#include "tests/fixtures/conversions.h"
#include "tests/fixtures/planting.h"

#include <cmath>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

using EditWords = std::vector<std::string>;

Outcome edit(const fs::path& source, const fs::path& destination, EditWords words) {
    words.insert(words.begin(), {"edit", source, destination, "--no-sync"});
    return runShardscope(words);
}

std::string listOf(std::string_view entries) {
    return fmt::format(R"({{"version": 1, "edits": [{}]}})", entries);
}

const fs::path zero3 = checkpointCase("zero3-bf16-dp3");

} // namespace

class TestEdits : public QObject {
    Q_OBJECT
private slots:
    void whatCannotBeRightIsRefusedBeforeWriting_data() {
        QTest::addColumn<QStringList>("words");
        QTest::addColumn<QString>("reason");
        const auto row = [](const char* reason, const EditWords& words) {
            QStringList list;
            for (const std::string& word : words)
                list << QString::fromStdString(word);
            QTest::newRow(reason) << list << reason;
        };
        const auto entry = [&](const char* reason, std::string_view text) { row(reason, {"--edits", listOf(text)}); };
        row("no edit is given", {});
        row("'*blocks.0*' would match blocks.0.0.weight", {"--drop", "blocks.0"});
        row("edit 2 (--reset-optimizer gain): no tensor matches 'gain'",
            {"--drop", "gain", "--reset-optimizer", "gain"});
        row("has moments", {"--reset-optimizer", "mix.*"});
        row("would leave no tensor", {"--drop", "*"});
        row("no tensor's name matches", {"--rename", "^absent=x"});
        row("two tensors would be named blocks.0.weight", {"--rename", R"(\.\d\.weight=.weight)"});
        row("two tensors would be named head.weight", {"--rename", "^mix=head"});
        row("no regular expression", {"--rename", "(=x"});
        row("--take needs --from", {"--take", "gain"});
        row("--from belongs to a --take", {"--drop", "gain", "--from", zero3});
        row("has the shape [40, 12], and [37, 12] in",
            {"--resize-vocabulary", "40", "--take", "embed.*", "--from", zero3});
        row("has no gain", {"--take", "gain", "--from", checkpointCase("dcp-fsdp2-dp3")});
        row("2 optimizer groups", {"--set", "group.2.lr=1"});
        row("only training in fp16", {"--set", "loss_scale=8"});
        row("holds no PEFT adapter", {"--fold-lora"});
        row("needs a newer Shardscope", {"--edits", R"({"version": 2, "edits": []})"});
        entry("has no key \"axes\"", R"({"edit": "slice", "tensors": "gain", "axes": [0]})");
        entry("needs \"into\"", R"({"edit": "split", "tensors": "gain"})");
        entry("--input best=PATH", R"({"edit": "take", "tensors": "gain", "from": "best"})");
        entry("has no elements 0 to 13", R"({"edit": "slice", "tensors": "shift", "end": 13})");
        entry("does not fit beside",
              R"({"edit": "concatenate", "tensors": ["*.1.weight", "*.3.weight"], "into": "*.both"})");
        entry("how they are trained",
              R"({"edit": "concatenate", "tensors": ["mix.weight", "blocks.0.1.weight"], "into": "both"})");
        entry("is tied to", R"({"edit": "split", "tensors": "embed.weight", "into": ["a", "b"], "axis": 1})");
    }
    void whatCannotBeRightIsRefusedBeforeWriting() {
        QFETCH(QStringList, words);
        QFETCH(QString, reason);
        const Scratch scratch;
        EditWords given;
        for (const QString& word : words)
            given.push_back(word.toStdString());
        const Outcome outcome = edit(zero2, scratch / "out", given);
        VERIFY_STATUS(outcome, 2);
        VERIFY_CONTAINS(outcome.errors, reason.toStdString());
        QVERIFY(fs::is_empty(scratch.path()));
    }

    void anEditChangesNothingElse_data() { addEveryCase(); }
    void anEditChangesNothingElse() {
        QFETCH(QString, name);
        const Scratch scratch;
        const fs::path source = scratch.copy(checkpointCase(name.toStdString()));
        const Contents before = contentsOf(source);
        const Json tensors = runShardscope({"inspect", source, "--json"}).json()["tensors"];
        const std::string tensor = tensors.array().front()["name"].string();
        EditWords words{"--take", tensor, "--from", source, "--allow-loss"};
        if (name.contains("elastic"))
            words.insert(words.end(), {"--set=lr=1", "--set=betas=.9,.99", "--set=eps=1e-8", "--set=weight_decay=0"});
        VERIFY_STATUS(edit(source, scratch / "out", words), 0);
        const Json diff = runShardscope({"diff", source, scratch / "out", "--json"}).json();
        QVERIFY(diff["tensors_compared"].integer() > 5);
        QVERIFY2(diff["differences"].array().empty(), toText(diff["differences"]).c_str());
        QVERIFY(contentsOf(source) == before);
    }

    void theFirstVersionsFileStillAppliesAndIsRecordedWithoutPaths() {
        const Scratch scratch;
        const fs::path sample = dataPath("edits/version-1.json");
        VERIFY_STATUS(edit(zero2, scratch / "out", {"--edits", sample, "--input", "other=" + zero3.string()}), 0);
        VERIFY_STATUS(runShardscope({"verify", scratch / "out", "--deep"}), 0);
        for (const auto& [name, bytes] : contentsOf(scratch / "out"))
            QVERIFY2(bytes.find("zero3-bf16") == std::string::npos, name.c_str());
        Json::Array expected = readJson(sample)["edits"].array();
        expected.emplace_back(Json::Object{{"edit", "drop"}, {"tensors", Json::Array{"gain"}}});
        for (const char* name : {"x.safetensors", "x.pt"}) {
            VERIFY_STATUS(runShardscope({"merge", scratch / "out", scratch / name, "--drop", "gain"}), 0);
            const Json recorded = runShardscope({"inspect", scratch / name, "--json"}).json()["edits"];
            QVERIFY(parseEdits(editsFileOf(recorded.array())) == parseEdits(editsFileOf(expected)));
        }
        // A checkpoint that replaces an edited one does not inherit its record.
        VERIFY_STATUS(runShardscope({"reshape", zero2, scratch / "out", "--force"}), 0);
        QVERIFY(runShardscope({"inspect", scratch / "out", "--json"}).json()["edits"].array().empty());
    }

    void aListMayBeTypedAsPeopleDo() {
        const Scratch scratch;
        replaceFile(scratch / "edits.json",
                    "\xEF\xBB\xBF// Mine.\r\n{\"version\": 1, \"edits\": [\r\n\r\n"
                    "{\"Edit\": \"Reset-Optimizer\", \"Tensors\": \"gain\", \"comment\": 1},]}");
        VERIFY_STATUS(edit(zero2, scratch / "typed", {"--edits", scratch / "edits.json"}), 0);
        VERIFY_STATUS(edit(zero2, scratch / "clean", {"--reset-optimizer", "gain"}), 0);
        QVERIFY(contentsOf(scratch / "typed") == contentsOf(scratch / "clean"));
    }

    void editsThatBuildOnEachOtherWithoutEndAreRefused() {
        const Scratch scratch;
        const std::vector<std::string> entries(300, R"({"edit": "repair_moments", "tensors": "gain"})");
        VERIFY_CONTAINS(edit(zero2, scratch / "out", {"--edits", listOf(join(entries, ","))}).errors, "too many edits");
    }

    void anInputIsNeitherReplacedNorTrustedBlindly() {
        const Scratch scratch;
        const fs::path input = scratch.copy(zero3);
        const EditWords take{"--take", "gain", "--from", input, "--force"};
        VERIFY_CONTAINS(edit(zero2, input, take).errors, "a source is never changed");
        plant(input, "gain", role::master, {0, 1}, [](float value) { return value + 1; });
        VERIFY_CONTAINS(edit(zero2, scratch / "out", take).errors, "do not match their CRC");
        QVERIFY(!fs::exists(scratch / "out"));
    }

    void everyCommandSeesTheEditsBeforeTheyAreWritten() {
        const Scratch scratch;
        const fs::path bad = scratch.copy(zero2);
        plant(bad, "embed.weight", role::expAvgSq, {5, 9}, [](float) { return NAN; });
        const Outcome before = runShardscope({"doctor", bad, "--json"});
        VERIFY_STATUS(before, 1);
        const Json fix = before.json()["checkpoints"].array()[0]["findings"].array()[0]["fix"];
        VERIFY_STATUS(runShardscope({"doctor", bad, "--edits", toText(editsFileOf(fix.array()))}), 0);
    }

    void aRecordThatFailsItsCrcIsRebuiltAndNotCopied() {
        const Scratch scratch;
        const fs::path bad = scratch.copy(zero2);
        plant(bad, "mix.weight", role::weight, {0, 1}, [](float value) { return value + 1; });
        VERIFY_CONTAINS(runShardscope({"repair", bad, scratch / "out"}).errors, "never invented");
        plant(bad, "embed.weight", role::weight, {5, 6}, [](float value) { return -value; });
        plant(bad, "embed.weight", role::expAvg, {5, 6}, [](float value) { return -value; });
        VERIFY_STATUS(runShardscope({"repair", bad, scratch / "out", "--from", zero2}), 0);
        VERIFY_STATUS(runShardscope({"diff", zero2, scratch / "out"}), 0);
    }

    void theCopiedCommandAndSeveralRanksWriteTheSameBytes() {
        const Scratch scratch;
        CheckpointRef source{.path = zero2, .edits = parseEdits(readJson(dataPath("edits/version-1.json")))};
        source.inputs = {{"other", zero3}};
        const std::string command =
            commandLineOf({.reshape = ReshapeRequest{source, scratch / "copied", std::string(sameFormat)}});
        VERIFY_CONTAINS(command, "--take 'blocks.1.*' --from");
        replaceFile(scratch / "script", shellQuoted(programPath().string()) + command.substr(command.find(' ')));
        QCOMPARE(ChildProcess({.arguments = {"sh", scratch / "script"}, .output = scratch / "log"}).wait().code, 0);
        const EditWords words{
            "--edits", dataPath("edits/version-1.json"), "--input", "other=" + zero3.string(), "--ranks", "3"};
        VERIFY_STATUS(edit(zero2, scratch / "ranks", words), 0);
        QVERIFY(contentsOf(scratch / "copied") == contentsOf(scratch / "ranks"));
    }

    void anAverageNeedsWeightsThatFit() {
        const Scratch scratch;
        const auto errorsOf = [&](const EditWords& more) {
            EditWords words{"average", zero2, zero3, "--out", scratch / "x.pt"};
            words.insert(words.end(), more.begin(), more.end());
            return runShardscope(words).errors;
        };
        VERIFY_CONTAINS(errorsOf({"--weights", "1,2,3"}), "2 checkpoints need as many weights");
        VERIFY_CONTAINS(errorsOf({"--weights", "1,-1"}), "cannot be negative");
        VERIFY_CONTAINS(errorsOf({"--weights", "0,0"}), "positive number");
        VERIFY_CONTAINS(errorsOf({"--ema", "1"}), "less than 1");
        VERIFY_CONTAINS(errorsOf({"--ema", "0.5", "--weights", "1,1"}), "not both");
        VERIFY_CONTAINS(runShardscope({"average", zero2, "--out", scratch / "x.pt"}).errors, "two or more");
        QVERIFY(fs::is_empty(scratch.path()));
    }
};

TEST_CLASS(TestEdits)
#include "test_edits.moc"
