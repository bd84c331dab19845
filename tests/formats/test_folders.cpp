// These tests check which checkpoint a path means, and read the folders that the real Trainer saved around its shards.

#include "engine/formats/open.h"
#include "engine/messages/checkpoint.h"
#include "tests/fixtures/testing.h"

#include <set>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

std::string namesIn(const fs::path& folder) {
    std::set<std::string> names;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder))
        names.insert(entry.path().filename());
    std::string text;
    for (const std::string& name : names)
        text += (text.empty() ? "" : " ") + name;
    return text;
}

} // namespace

class TestFolders : public QObject {
    Q_OBJECT

    std::unique_ptr<Scratch> m_scratch;

    fs::path at(const fs::path& name) const { return *m_scratch / name; }
    fs::path trainerFolder(const std::string& kind, const fs::path& name) const {
        return m_scratch->copy(dataPath("trainers") / kind, name);
    }

private slots:
    void init() { m_scratch = std::make_unique<Scratch>(); }

    void aHalfSavedFolderIsPassedOver_data() {
        QTest::addColumn<QString>("kind");
        QTest::addColumn<QString>("removed");
        QTest::addColumn<QString>("cut");
        QTest::addColumn<QString>("message");
        const auto row = [](const char* name, const char* kind, const char* removed, const char* cut,
                            const char* message) { QTest::newRow(name) << kind << removed << cut << message; };
        row("no state", "zero3", "trainer_state.json", "", "trainer_state.json is missing");
        row("cut state", "zero3", "", "trainer_state.json", "trainer_state.json is damaged");
        row("shards alone", "zero3",
            "trainer_state.json rng_state_0.pth rng_state_1.pth scheduler.pt training_args.bin latest", "",
            "trainer_state.json is missing");
        row("no shards", "zero3", "global_step3 trainer_state.json", "", "it has no weights");
        row("one rank's random state", "zero3", "rng_state_1.pth", "", "rng_state_1.pth");
        row("cut random state", "zero3", "", "rng_state_1.pth", "rng_state_1.pth is damaged");
        row("no scheduler", "zero3", "scheduler.pt", "", "scheduler.pt is missing");
        row("no FSDP optimizer", "fsdp2", "optimizer_0", "", "optimizer's state is missing");
        row("no FSDP metadata", "fsdp2", "optimizer_0/.metadata", "", "optimizer_0/.metadata is missing");
        row("cut FSDP model", "fsdp2", "", "pytorch_model_fsdp_0/__1_0.distcp", "__1_0.distcp is damaged");
    }

    void aHalfSavedFolderIsPassedOver() {
        QFETCH(QString, kind);
        QFETCH(QString, removed);
        QFETCH(QString, cut);
        QFETCH(QString, message);
        const fs::path whole = trainerFolder(kind.toStdString(), "run/checkpoint-3");
        const fs::path half = trainerFolder(kind.toStdString(), "run/checkpoint-4");
        for (const QString& name : removed.split(' ', Qt::SkipEmptyParts))
            fs::remove_all(half / name.toStdString());
        if (!cut.isEmpty())
            fs::resize_file(half / cut.toStdString(), 100);
        QCOMPARE(runShardscope({"verify", whole}).status, 0);
        const Outcome verdict = runShardscope({"verify", half});
        QCOMPARE(verdict.status, 1);
        VERIFY_CONTAINS(verdict.output + verdict.errors, message.toStdString());
        QCOMPARE(runShardscope({"latest", at("run")}).output, whole.string() + "\n");
        QCOMPARE(runShardscope({"reshape", half, at("out"), "--dp", "3"}).status, 1);
    }

    void weightsOutliveWhatOnlyResumingNeeds() {
        const fs::path folder = trainerFolder("fsdp2", "checkpoint-3");
        QCOMPARE(runShardscope({"merge", folder, at("whole.safetensors")}).status, 0);
        fs::resize_file(folder / "optimizer_0/__1_0.distcp", 100);
        fs::remove(folder / "rng_state_1.pth");
        QCOMPARE(runShardscope({"merge", folder, at("weights.safetensors")}).status, 0);
        QCOMPARE(readFile(at("weights.safetensors")), readFile(at("whole.safetensors")));
        QCOMPARE(runShardscope({"merge", folder, at("all.safetensors"), "--optimizer"}).status, 1);
    }

    void anUnfinishedSaveConvertsWithConsent() {
        const fs::path folder = trainerFolder("zero3", "checkpoint-3");
        fs::remove(folder / "trainer_state.json");
        VERIFY_CONTAINS(runShardscope({"merge", folder, at("model")}).errors, "--allow-loss");
        QCOMPARE(runShardscope({"merge", folder, at("model"), "--allow-loss"}).status, 0);
    }

    void aReshapedFolderKeepsEveryFile() {
        const fs::path folder = trainerFolder("zero3", "checkpoint-3");
        fs::create_directory(folder / "notes");
        replaceFile(folder / "notes/why.txt", "mine");
        for (const fs::path& source : {folder, folder / "global_step3"}) {
            fs::remove_all(at("out"));
            QCOMPARE(runShardscope({"reshape", source, at("out"), "--dp", "3", "--zero-stage", "2"}).status, 0);
            QCOMPARE(namesIn(at("out")), "config.json generation_config.json global_step3 latest notes rng_state_0.pth "
                                         "rng_state_1.pth rng_state_2.pth scheduler.pt trainer_state.json "
                                         "training_args.bin");
            for (const char* name : {"trainer_state.json", "scheduler.pt", "rng_state_1.pth", "notes/why.txt"})
                QCOMPARE(readFile(at("out") / name), readFile(folder / name));
        }
        QCOMPARE(runShardscope({"reshape", folder, at("one"), "--dp", "1"}).status, 0);
        QCOMPARE(readFile(at("one/rng_state.pth")), readFile(folder / "rng_state_0.pth"));
        QVERIFY(!fs::exists(at("one/rng_state_1.pth")));
    }

    void anFsdpFolderIsOneCheckpoint() {
        const fs::path folder = trainerFolder("fsdp2", "checkpoint-3");
        const Json reply = runShardscope({"inspect", folder, "--json"}).json();
        QCOMPARE(reply["step"].integer(), 3);
        QCOMPARE(reply["groups"].array().size(), 2U);
        QCOMPARE(runShardscope({"reshape", folder, at("out"), "--dp", "3"}).status, 0);
        QCOMPARE(namesIn(at("out/optimizer_0")), ".metadata __0_0.distcp __1_0.distcp __2_0.distcp");
        QCOMPARE(runShardscope({"diff", folder, at("out")}).status, 0);
    }

    void aSecondEngineIsConvertedToo() {
        const fs::path tag = checkpointCase("zero2-bf16-dp3") / "global_step3";
        m_scratch->copy(tag, "saved/pytorch_model");
        m_scratch->copy(checkpointCase("zero3-fp16-dp2") / "global_step3", "saved/pytorch_model_1");
        replaceFile(at("saved/latest"), "pytorch_model_1");
        for (int rank = 0; rank < 3; ++rank)
            m_scratch->copy(dataPath("trainers/zero3/rng_state_0.pth"),
                            fmt::format("saved/random_states_{}.pkl", rank));
        QCOMPARE(runShardscope({"inspect", at("saved"), "--json"}).json()["topology"]["dp"].integer(), 3);
        VERIFY_CONTAINS(runShardscope({"merge", at("saved"), at("model")}).errors, "weights in pytorch_model_1");
        QCOMPARE(runShardscope({"reshape", at("saved"), at("out"), "--dp", "2"}).status, 0);
        QCOMPARE(namesIn(at("out")), "latest pytorch_model pytorch_model_1 random_states_0.pkl random_states_1.pkl");
        QCOMPARE(runShardscope({"diff", at("saved"), at("out")}).status, 0);
        QCOMPARE(runShardscope({"reshape", at("saved/pytorch_model_1"), at("one"), "--dp", "3"}).status, 0);
        fs::remove_all(at("out/pytorch_model_1"));
        VERIFY_CONTAINS(runShardscope({"verify", at("out")}).output, "pytorch_model_1 is missing");
    }

    void theLibraryTakesAnyKindOfPath() {
        const fs::path folder = trainerFolder("zero3", "checkpoint-3");
        QCOMPARE(openCheckpoint(fs::directory_entry(folder)).state.step, 3);
        QCOMPARE(openCheckpoint(std::string_view(folder.native())).state.step, 3);
        QCOMPARE(openCheckpoint(folder.c_str()).state.step, 3);
        const CheckpointRef checkpoint{.path = folder, .rules = folder / "rules.json", .names = "{}"};
        const std::string rules = checkpoint.rules;
        QCOMPARE(rules, (folder / "rules.json").string());
        QVERIFY(fromJson<CheckpointRef>(toJson(checkpoint)) == checkpoint);
    }

    void fragmentsAreNotOffered() {
        const fs::path weights = dataPath("merged/v1.safetensors");
        m_scratch->copy(weights, "run/step-1/model.safetensors");
        m_scratch->copy(weights, "run/step-2/model_rank_0.safetensors");
        m_scratch->copy(weights, "run/step-2/model_rank_1.safetensors");
        m_scratch->copy(dataPath("trainers/fsdp2/optimizer_0"), "run/step-3/optimizer");
        QCOMPARE(runShardscope({"latest", at("run")}).output, at("run/step-1").string() + "\n");
        VERIFY_CONTAINS(runShardscope({"inspect", at("run/step-2")}).errors, "file for each rank");
        VERIFY_CONTAINS(runShardscope({"merge", at("run/step-2/model_rank_0.safetensors"), at("out")}).errors,
                        "model_rank_1.safetensors");
    }

    void ungatheredWeightsAreNotWhole_data() {
        QTest::addColumn<QString>("header");
        QTest::addColumn<QString>("message");
        QTest::newRow("empty") << R"({"__metadata__":{"format":"pt"}})" << "holds no tensors";
        QTest::newRow("flat") << R"({"model.embed_tokens.weight":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}})"
                              << "should be a matrix";
    }

    void ungatheredWeightsAreNotWhole() {
        QFETCH(QString, header);
        QFETCH(QString, message);
        std::string file(8, '\0');
        file[0] = static_cast<char>(header.size());
        file += header.toStdString() + std::string(header.contains("shape") ? 8 : 0, '\0');
        const fs::path folder = trainerFolder("zero3", "run/checkpoint-3");
        replaceFile(folder / "adapter_model.safetensors", file);
        for (const fs::path& path : {folder / "adapter_model.safetensors", folder}) {
            const Outcome verdict = runShardscope({"verify", path});
            QCOMPARE(verdict.status, 1);
            VERIFY_CONTAINS(verdict.output, message.toStdString());
        }
        // The shards still resume and convert.
        QCOMPARE(runShardscope({"latest", at("run")}).output, folder.string() + "\n");
        QCOMPARE(runShardscope({"reshape", folder, at("out"), "--dp", "3"}).status, 0);
        QVERIFY(!fs::exists(at("out/adapter_model.safetensors")));
    }

    void aStaleLatestFileIsNamed() {
        const fs::path saves = m_scratch->copy(checkpointCase("zero2-bf16-dp3"), "saves");
        m_scratch->copy(saves / "global_step3", "saves/global_step10");
        const Outcome merged = runShardscope({"merge", saves, at("out.safetensors")});
        VERIFY_CONTAINS(merged.output, "Read " + (saves / "global_step3").string());
        VERIFY_CONTAINS(merged.errors, "the newer global_step10");
        QCOMPARE(runShardscope({"merge", saves / "global_step10", at("new.safetensors")}).errors, "");
    }

    void ourOwnRunOpensItsNewestWholeCheckpoint() {
        const fs::path saves = m_scratch->copy(dataPath("training/onebit-adam-zero1-v1"), "saves");
        const std::string tag = readFile(saves / "latest");
        m_scratch->copy(saves / tag, "saves/global_step100");
        fs::resize_file(m_scratch->copy(saves / tag, "saves/global_step200") / "mp_rank_00_model_states.pt", 100);
        const Json reply = runShardscope({"inspect", saves, "--json"}).json();
        QCOMPARE(reply["path"].string(), (saves / "global_step100").string());
        VERIFY_CONTAINS(toText(reply["findings"]), "global_step200");
    }

    void aJobsOwnKeysAreNotPublished() {
        const fs::path source = checkpointCase("zero2-bf16-dp3");
        const std::string secret = "client state must survive";
        VERIFY_CONTAINS(readFile(source / "global_step3/mp_rank_00_model_states.pt"), secret);
        for (const char* name : {"out.safetensors", "out.pt"}) {
            QCOMPARE(runShardscope({"merge", source, at(name), "--optimizer"}).status, 0);
            QVERIFY(readFile(at(name)).find(secret) == std::string::npos);
        }
    }
};

TEST_CLASS(TestFolders)
#include "test_folders.moc"
