// The command line converts checkpoints that real frameworks wrote, and the values of their live optimizers judge it.

#include "engine/support/error.h"
#include "tests/fixtures/testing.h"

#include <QProcess>

#include <map>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

using Words = std::vector<std::string>;
/// Each name maps to the tensor's type, shape and bytes.
using Tensors = std::map<std::string, std::string>;

Tensors tensorsIn(const fs::path& path) {
    const std::string file = readFile(path);
    Index length = 0;
    std::memcpy(&length, file.data(), sizeof length);
    const Json header = parseJson(file.substr(8, length), path.string());
    Tensors tensors;
    for (const auto& [name, entry] : header.object()) {
        if (name == "__metadata__")
            continue;
        const Json::Array& range = entry["data_offsets"].array();
        tensors[name] = entry["dtype"].string() + toText(entry["shape"]) +
                        file.substr(8 + length + range[0].integer(), range[1].integer() - range[0].integer());
    }
    return tensors;
}

/// The files list a tied weight under its first name only.
Tensors expectedOf(const std::string& name) {
    Tensors tensors = tensorsIn(checkpointCase(name).parent_path() / "expected.safetensors");
    if (tensors.contains("embed.weight"))
        tensors.emplace("head.weight", tensors["embed.weight"]);
    return tensors;
}

std::string differences(const Tensors& found, const Tensors& expected) {
    std::string names;
    for (const auto& [name, value] : expected)
        names += !found.contains(name) ? " -" + name : found.at(name) != value ? " !" + name : "";
    for (const auto& [name, value] : found)
        names += expected.contains(name) ? "" : " +" + name;
    return names;
}

Words operator+(Words words, const Words& more) {
    words.insert(words.end(), more.begin(), more.end());
    return words;
}

Words wordsOf(const QString& text) {
    Words words;
    for (const QString& word : text.split(' ', Qt::SkipEmptyParts))
        words.push_back(word.toStdString());
    return words;
}

/// The result is the text of `--names` for one group of all that the case trains.
std::string trainedNamesOf(const std::string& name) {
    constexpr std::string_view prefix = "optimizer.exp_avg.";
    Json::Array names;
    for (const auto& [key, value] : expectedOf(name))
        if (key.starts_with(prefix))
            names.emplace_back(key.substr(prefix.size()));
    return toText(Json::Object{{"groups", Json::Array{Json(names)}}});
}

constexpr auto zero0Names = R"({"groups": [
    ["embed.weight", "blocks.0.1.weight", "blocks.0.3.weight", "blocks.1.1.weight", "blocks.1.3.weight"],
    ["gain", "blocks.0.0.weight", "blocks.0.0.bias", "blocks.0.1.bias", "blocks.0.3.bias",
     "blocks.1.0.weight", "blocks.1.0.bias", "blocks.1.1.bias", "blocks.1.3.bias"]]})";

} // namespace

class TestFormats : public QObject {
    Q_OBJECT

    std::unique_ptr<Scratch> m_scratch;

    fs::path at(const fs::path& name) const { return *m_scratch / name; }

    Outcome merge(const fs::path& source, const Words& options) const {
        return runShardscope(Words{"merge", source, at("merged.safetensors"), "--force", "--no-sync"} + options);
    }

    Tensors merged(const fs::path& source, const Words& options = {"--optimizer"}) const {
        if (const Outcome outcome = merge(source, options); outcome.status != 0)
            fail("the merge failed: {}", outcome.errors);
        return tensorsIn(at("merged.safetensors"));
    }

    std::string mergeError(const fs::path& source, const Words& options = {"--optimizer"}) const {
        const Outcome outcome = merge(source, options);
        if (outcome.status != 1 && outcome.status != 2)
            fail("the merge was not refused, but ended with status {}", outcome.status);
        return outcome.errors;
    }

    static Outcome reshape(const fs::path& source, const fs::path& destination, const Words& options) {
        return runShardscope(Words{"reshape", source, destination, "--no-sync"} + options);
    }

private slots:
    void ranksThatShareTheWritingReadAFileOfNamesWithAComment() {
        replaceFile(at("names.json"), std::string("\xEF\xBB\xBF// These are the groups.\r\n") + zero0Names);
        const Words flags{"--optimizer", "--names", at("names.json"), "--ranks", "2"};
        QCOMPARE(differences(merged(checkpointCase("zero0-fp32-dp2"), flags), expectedOf("zero0-fp32-dp2")), "");
    }

    void anIndexMayBeginWithAByteOrderMark() {
        VERIFY_STATUS(runShardscope({"merge", checkpointCase("zero2-bf16-dp3"), at("model"), "--max-shard-size", "4K"}),
                      0);
        const fs::path index = at("model/model.safetensors.index.json");
        replaceFile(index, "\xEF\xBB\xBF" + readFile(index));
        VERIFY_STATUS(runShardscope({"diff", checkpointCase("zero2-bf16-dp3"), at("model"), "--weights-only"}), 0);
    }

    void init() { m_scratch = std::make_unique<Scratch>(); }

    void mergesBitForBit_data() {
        QTest::addColumn<QString>("folder");
        for (const fs::directory_entry& entry : fs::directory_iterator(dataPath("checkpoints")))
            if (entry.is_directory())
                QTest::newRow(entry.path().filename().c_str()) << entry.path().filename().c_str();
    }

    void mergesBitForBit() {
        QFETCH(QString, folder);
        const std::string name = folder.toStdString();
        const Words names = name.starts_with("zero0") ? Words{"--names", zero0Names} : Words{};
        QCOMPARE(differences(merged(checkpointCase(name), Words{"--optimizer"} + names), expectedOf(name)), "");
    }

    void everyFormatHoldsEveryCase_data() { mergesBitForBit_data(); }

    void everyFormatHoldsEveryCase() {
        QFETCH(QString, folder);
        const std::string name = folder.toStdString();
        fs::path source = checkpointCase(name);
        Words names = name.starts_with("zero0") ? Words{"--names", zero0Names} : Words{};
        // These cases record no hyperparameters, and ONNX Runtime no order either.
        if (name.starts_with("ort") || name.ends_with("elastic"))
            names = wordsOf("--set lr=1e-3 --set betas=0.9,0.999 --set eps=1e-8 --set weight_decay=0");
        if (name.starts_with("ort"))
            names = names + Words{"--names", trainedNamesOf(name)};
        for (const char* step : {"--format deepspeed --zero-stage 1 --dp 6", "--format universal --ep 1",
                                 "--format ort --dp 5", "--format dcp --dp 7", "--format ort --dp 1"}) {
            const Outcome outcome = reshape(source, at(step), wordsOf(step) + std::exchange(names, {}));
            VERIFY_STATUS(outcome, 0);
            source = at(step);
            QCOMPARE(step + differences(merged(source), expectedOf(name)), step);
        }
    }

    void namelessStateStaysVisibleAndIsNeverGuessed() {
        const fs::path source = checkpointCase("zero0-fp32-dp2");
        Tensors weights = expectedOf("zero0-fp32-dp2");
        std::erase_if(weights, [](const auto& entry) { return entry.first.starts_with("optimizer."); });
        QCOMPARE(differences(merged(source, {}), weights), "");
        VERIFY_CONTAINS(runShardscope({"inspect", source}).output, "optimizer.group.1.8");
        VERIFY_CONTAINS(mergeError(source), "--allow-loss");
        VERIFY_CONTAINS(mergeError(source, {"--names", R"({"groups": [["gain"], ["shift"]]})"}),
                        "group 0 has 5 parameters");

        const Outcome sameStage = reshape(source, at("dp3"), {"--dp", "3"});
        VERIFY_STATUS(sameStage, 0);
        QCOMPARE(differences(merged(at("dp3"), {"--optimizer", "--names", zero0Names}), expectedOf("zero0-fp32-dp2")),
                 "");
        const Json dryRun = reshape(source, at("zero2"), {"--zero-stage", "2", "--dry-run", "--json"}).json();
        VERIFY_CONTAINS(toText(dryRun["losses"]), "optimizer state of 14 parameters");
        QCOMPARE(reshape(source, at("zero2"), {"--zero-stage", "2"}).status, 2);
        QVERIFY(!fs::exists(at("zero2")));
    }

    void nothingIsMadeUpForDeepSpeed() {
        const fs::path source = checkpointCase("ort-adam-fp32-dp3");
        const Words target{"--format", "deepspeed", "--json"};
        const Outcome dryRun = reshape(source, at("out"), target + Words{"--dry-run"});
        VERIFY_STATUS(dryRun, 1);
        VERIFY_CONTAINS(toText(dryRun.json()["obstacles"]), "unproven_order");
        VERIFY_CONTAINS(toText(dryRun.json()["obstacles"]), "unknown_hyperparameters");

        const Words named = target + Words{"--names", trainedNamesOf("ort-adam-fp32-dp3")};
        const Words set = wordsOf("--set lr=1 --set group.0.lr=2e-5 --set betas=0.8,0.9 --set eps=1e-6");
        VERIFY_CONTAINS(reshape(source, at("out"), named + set).errors, "optimizer's weight_decay");
        for (const char* wrong : {"lr=fast", "lr=-1", "betas=0.9", "momentum=0.9", "group.1.lr=1", "lr"})
            VERIFY_CONTAINS(reshape(source, at("out"), named + set + Words{"--set", wrong}).errors,
                            std::string("--set ") + wrong);
        QCOMPARE(reshape(source, at("out"), named + set + Words{"--set", "weight_decay=0.25"}).status, 0);
        const Json group = runShardscope({"inspect", at("out"), "--json"}).json()["groups"].array().at(0);
        QCOMPARE(group["hyperparameters"]["lr"].number(), 2e-5);
        QCOMPARE(group["hyperparameters"]["weight_decay"].number(), 0.25);
    }

    void namesMustFitTheRecordedGroups() {
        const fs::path source = checkpointCase("zero2-bf16-dp3");
        const auto errorsWith = [&](const std::string& names) {
            return reshape(source, at("out"), {"--names", names}).errors;
        };
        VERIFY_CONTAINS(errorsWith(R"({"groups": [["gain"]]})"), "leaves out");
        VERIFY_CONTAINS(errorsWith(R"({"groups": [["gain", "gain"]]})"), "twice");
        VERIFY_CONTAINS(errorsWith(R"({"groups": [["mix.weight"]]})"), "does not train");
        VERIFY_CONTAINS(errorsWith(trainedNamesOf("zero2-bf16-dp3")), "different hyperparameters");
    }

    void mergeOptions() {
        const fs::path source = checkpointCase("zero3-bf16-dp3");
        const Tensors trainable = merged(source, {"--trainable-only", "--drop-tied"});
        QCOMPARE(trainable.size(), 14U);
        QVERIFY(!trainable.contains("mix.weight") && !trainable.contains("head.weight") &&
                !trainable.contains("shift"));
        const Tensors half = merged(source, {"--dtype", "BF16"});
        QVERIFY(half.at("embed.weight").starts_with("BF16[37,12]"));
        QCOMPARE(half.at("seen"), expectedOf("zero3-bf16-dp3").at("seen"));
        VERIFY_CONTAINS(runShardscope({"merge", source, at("model.gguf")}).errors, "no .gguf file");
        VERIFY_CONTAINS(mergeError(source, {"--dtype", "int8"}), "--dtype takes");

        for (const std::string output : {"model.pt", "folder"}) {
            const Outcome outcome = runShardscope(Words{"merge", source, at(output), "--optimizer"} +
                                                  (output == "folder" ? Words{"--max-shard-size", "3K"} : Words{}));
            VERIFY_STATUS(outcome, 0);
            QCOMPARE(differences(merged(at(output)), expectedOf("zero3-bf16-dp3")), "");
            QCOMPARE(runShardscope({"inspect", at(output), "--json"}).json()["step"].integer(), 3);
        }
        QVERIFY(std::distance(fs::directory_iterator(at("folder")), {}) > 5);
    }

    void dryRunListsWhatTheRealRunWrites() {
        const Words options{"--tp", "4", "--pp", "1", "--dp", "3", "--json"};
        const Json plan =
            reshape(checkpointCase("3d-bf16-tp2-pp2-dp2"), at("out"), options + Words{"--dry-run"}).json();
        QVERIFY(fs::is_empty(m_scratch->path()));
        VERIFY_CONTAINS(toText(plan["settings"]), "padded vocabulary size: 64");
        VERIFY_CONTAINS(toText(plan["warnings"]), "padding");
        QCOMPARE(reshape(checkpointCase("3d-bf16-tp2-pp2-dp2"), at("out"), options).status, 0);
        Index bytes = 0;
        for (const Json& file : plan["files"].array())
            QCOMPARE(stampOf(at("out") / file["name"].string()).size, file["bytes"].integer());
        for (const fs::directory_entry& entry : fs::recursive_directory_iterator(at("out")))
            bytes += entry.is_regular_file() ? static_cast<Index>(entry.file_size()) : 0;
        QCOMPARE(bytes, plan["disk_bytes"].integer());
        VERIFY_CONTAINS(reshape(checkpointCase("3d-bf16-tp2-pp2-dp2"), at("out"), options).errors, "--force");
    }

    void impossibleTargetsAreExplained_data() {
        QTest::addColumn<QString>("name");
        QTest::addColumn<QString>("message");
        const QString dense = "zero2-bf16-dp3";
        const QString pipe = "3d-bf16-tp2-pp2-dp2";
        const QString moe = "moe-zero2-bf16-dp4-ep2";
        QTest::newRow("--dp 0") << dense << "at least 1";
        QTest::newRow("--dp 200000") << dense << "limit";
        QTest::newRow("--zero-stage 4") << dense << "0, 1, 2 or 3";
        QTest::newRow("--tp 2") << dense << R"({"pattern":"blocks\\.\\d+\\.\\d+\\.weight","split":"?")";
        QTest::newRow("--pp 2") << dense << "PipelineModule";
        QTest::newRow("--ep 2") << dense << "has none";
        QTest::newRow("--format gguf") << dense << "universal";
        QTest::newRow("--format dcp --zero-stage 2") << dense << "no meaning";
        QTest::newRow("--tp 3") << pipe << "num_attention_heads";
        QTest::newRow("--pp 5") << pipe << "4 transformer blocks";
        QTest::newRow("--pp 3 --partition 0,4,2") << pipe << "does not cut";
        QTest::newRow("--zero-stage 2") << pipe << "stage 0 or 1";
        QTest::newRow("--ep 3 --dp 3") << moe << "4 experts";
        QTest::newRow("--dp 3") << moe << "does not divide 3 ranks";
        QTest::newRow("--zero-stage 3") << moe << "stage 1 or 2";
    }

    void impossibleTargetsAreExplained() {
        QFETCH(QString, name);
        QFETCH(QString, message);
        const Outcome outcome =
            reshape(checkpointCase(name.toStdString()), at("out"), wordsOf(QTest::currentDataTag()));
        VERIFY_STATUS(outcome, 2);
        VERIFY_CONTAINS(outcome.errors, message.toStdString());
        QVERIFY(fs::is_empty(m_scratch->path()));
    }

    void anyLostFileIsRefusedByName_data() {
        QTest::addColumn<QString>("name");
        for (const char* name :
             {"zero3-bf16-dp3", "3d-bf16-tp2-pp2-dp2", "moe-zero2-bf16-dp4-ep2", "dcp-fsdp2-dp3", "ort-lamb-mixed-dp4"})
            QTest::newRow(name) << name;
    }

    void anyLostFileIsRefusedByName() {
        QFETCH(QString, name);
        const fs::path source = m_scratch->copy(checkpointCase(name.toStdString()));
        for (const fs::directory_entry& entry : std::vector(begin(fs::recursive_directory_iterator(source)), {})) {
            if (!entry.is_regular_file() || entry.path().filename() == "latest")
                continue;
            const std::string content = readFile(entry.path());
            for (const bool isCut : {true, false}) {
                isCut ? fs::resize_file(entry.path(), content.size() / 2) : void(fs::remove(entry.path()));
                const Outcome outcome = runShardscope({"merge", source, at("out.safetensors")});
                VERIFY_CONTAINS(outcome.errors,
                                entry.path().filename().string() + (isCut ? " is damaged" : " is missing"));
                VERIFY_STATUS(outcome, 1);
                QVERIFY(!fs::exists(at("out.safetensors")));
            }
            replaceFile(entry.path(), content);
        }
    }

    void weightsWithoutTheirShardsNeedConsent() {
        const fs::path source =
            m_scratch->copy(checkpointCase("zero2-fp16-dp4") / "global_step3/mp_rank_00_model_states.pt",
                            "tag/mp_rank_00_model_states.pt");
        VERIFY_CONTAINS(mergeError(source, {}), "optimizer state are missing");
        const Tensors weights = merged(source, {"--allow-loss", "--dtype", "fp16"});
        QCOMPARE(differences(weights, merged(checkpointCase("zero2-fp16-dp4"), {"--dtype", "fp16"})), "");
    }

    void opensFromEveryLevelOfATrainerFolder() {
        const fs::path step = m_scratch->copy(checkpointCase("zero2-bf16-dp3"), "out put/checkpoint-10");
        m_scratch->copy(checkpointCase("zero2-fp16-dp4"), "out put/checkpoint-9");
        replaceFile(step / "latest", "\xEF\xBB\xBFglobal_step3\r\n");
        for (const char* name : {"config.json", "tokenizer.json", "trainer_state.json"})
            replaceFile(step / name, "{}");
        for (const fs::path& path : {step.parent_path(), step, step / "latest", step / "global_step3/",
                                     step / "global_step3/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"})
            QCOMPARE(differences(merged(path), expectedOf("zero2-bf16-dp3")), "");
        QCOMPARE(runShardscope({"merge", step, at("model")}).status, 0);
        QVERIFY(fs::exists(at("model/config.json")) && fs::exists(at("model/tokenizer.json")) &&
                !fs::exists(at("model/trainer_state.json")));
        QCOMPARE(reshape(step, at("dp2"), {"--dp", "2"}).status, 0);
        QVERIFY(fs::exists(at("dp2/trainer_state.json")) && fs::exists(at("dp2/tokenizer.json")));
    }

    void inspectAccountsForTheBytes() {
        const Json reply = runShardscope({"inspect", checkpointCase("zero2-fp16-dp4"), "--json"}).json();
        QCOMPARE(reply["producer"].string(), "DeepSpeed 0.19.6");
        QCOMPARE(reply["topology"]["dp"].integer(), 4);
        QCOMPARE(reply["loss_scale"].number(), 16.0);
        // Groups of 1,644 and 123 elements are padded to 1,648 and 128, in the master, in both moments and in fp16.
        VERIFY_CONTAINS(toText(reply["bytes_by_role"]), R"({"role":"master","bytes":7068})");
        QCOMPARE(reply["padding_bytes"].integer(), 9 * 12);
        QVERIFY(reply["unused_bytes"].integer() >= 9 * 2);
        QCOMPARE(reply["state"]["epoch"].integer(), 7);

        const fs::path damaged = m_scratch->copy(checkpointCase("zero2-fp16-dp4"));
        fs::remove(damaged / "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt");
        QCOMPARE(runShardscope({"inspect", damaged, "--json"}).json()["padding_bytes"].integer(), 9 * 12);
    }

    void ranksAreOrderedAsNumbers() {
        const Outcome many = reshape(checkpointCase("zero2-bf16-dp3"), at("dp256"), {"--dp", "256"});
        VERIFY_STATUS(many, 0);
        QCOMPARE(runShardscope({"inspect", at("dp256"), "--json"}).json()["producer"].string(), "Shardscope");
        QCOMPARE(reshape(at("dp256"), at("dp128"), {"--dp", "128", "--zero-stage", "3"}).status, 0);
        QCOMPARE(differences(merged(at("dp128")), expectedOf("zero2-bf16-dp3")), "");

        // Each of 104 model-parallel ranks gets one row of the vocabulary.
        const Words rules{"--rules", R"({"rules": [{"pattern": "embed.weight", "split": 0, "vocabulary": true},
                                                   {"pattern": ".*", "split": "replicated"}], "vocabulary_size": 37})"};
        VERIFY_CONTAINS(
            reshape(at("dp128"), at("tp104"), Words{"--dp", "1", "--tp", "104", "--zero-stage", "1"} + rules).errors,
            "past 100");
        QCOMPARE(differences(merged(at("tp104")), expectedOf("zero2-bf16-dp3")), "");
    }

    void anUnknownFormatSaysWhatWasFound() {
        replaceFile(at("model.gguf"), "GGUF");
        const Outcome outcome = runShardscope({"inspect", m_scratch->path()});
        VERIFY_STATUS(outcome, 2);
        VERIFY_CONTAINS(outcome.errors, "a GGUF model");
        VERIFY_CONTAINS(outcome.errors, "PyTorch DCP");
    }

    void version1OfOurMetadataOpens() {
        const Json reply = runShardscope({"inspect", dataPath("merged/v1.safetensors"), "--json"}).json();
        QCOMPARE(reply["groups"].array().size(), 2U);
        QCOMPARE(reply["groups"].array().front()["hyperparameters"]["weight_decay"].number(), 0.1);
        const Outcome outcome = reshape(dataPath("merged/v1.safetensors"), at("out"),
                                        {"--format", "deepspeed", "--zero-stage", "3", "--dp", "2"});
        VERIFY_STATUS(outcome, 0);
        QCOMPARE(differences(merged(at("out")), expectedOf("zero2-bf16-dp3")), "");
    }

    /// Megatron saved one state in both formats. tests/interop/test_megatron_*.py let it judge what we write.
    void megatronsStateSurvivesEveryForm() {
        fs::path last = dataPath("trainers/megatron-torch");
        for (const std::vector<std::string>& options : std::initializer_list<std::vector<std::string>>{
                 {"--format", "megatron", "--tp", "2", "--pp", "1", "--ep", "2"},
                 {"--format", "dcp", "--dp", "3"},
                 {"--format", "megatron-torch", "--tp", "2", "--pp", "2", "--transformer-impl", "transformer_engine"},
                 {"--format", "deepspeed", "--zero-stage", "3"}}) {
            const fs::path next = at("as-" + options[1]);
            VERIFY_STATUS(reshape(last, next, options), 0);
            const Json report =
                runShardscope({"diff", last = next, dataPath("trainers/megatron-dist"), "--json"}).json();
            QVERIFY(report["tensors_compared"].integer() > 50 && report["only_in_b"].array().empty());
            // Another framework has no rows of padding, so those come back as zeros.
            for (const Json& difference : report["differences"].array())
                QVERIFY(options[1] == "megatron-torch" && difference["shape"].array().front() == Json(16));
        }
    }

    /// tests/interop/test_public_files.py compares their values with those that PyTorch reads.
    void publicFilesOpen() {
        if (publicPath("ckpt_mnist.pt").empty())
            QSKIP("SHARDSCOPE_PUBLIC_DATA is not set");
        std::vector paths{publicPath("ckpt_mnist.pt"), publicPath("megatron-dcp-tp2"),
                          publicPath("safetensors-sharded")};
        for (const char* folder : {"torch-optimizers", "torch-single-tensors"})
            paths.insert(paths.end(), fs::directory_iterator(publicPath(folder)), {});
        for (const fs::path& path : paths) {
            const Outcome outcome = runShardscope({"verify", path, "--deep"});
            QVERIFY2(outcome.status == 0, (path.string() + outcome.output + outcome.errors).c_str());
        }
        VERIFY_CONTAINS(mergeError(publicPath("lfs-pointers")), "bert_toy_lamb.ZeRO.3.3.ort.pt is a Git LFS pointer");
    }

    void theCommandLineLinksNoHeavyLibrary() {
        QProcess ldd;
        ldd.start("ldd", {QString::fromStdString(programPath().string())});
        QVERIFY(ldd.waitForFinished());
        const QString libraries = ldd.readAllStandardOutput();
        QVERIFY(libraries.contains("libc.so"));
        for (const char* heavy : {"libQt", "libtorch", "libmpi", "libcuda", "libnccl"})
            QVERIFY2(!libraries.contains(heavy), heavy);
    }
};

TEST_CLASS(TestFormats)
#include "test_formats.moc"
