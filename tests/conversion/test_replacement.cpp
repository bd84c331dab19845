// These tests check what --force replaces and spares, and what writers do who meet at one destination.

#include "engine/conversion/destination.h"
#include "engine/formats/open.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/storage/staging.h"
#include "engine/support/text.h"
#include "tests/fixtures/conversions.h"
#include "tests/fixtures/planting.h"
#include "tests/fixtures/traced_run.h"

#include <thread>

using namespace shardscope;
using namespace shardscope::testing;
using namespace std::chrono_literals;

namespace {

/// Each of the words names a file, which gets `content`.
void put(const fs::path& folder, std::string_view names, std::string_view content) {
    for (const std::string& name : names.empty() ? std::vector<std::string>() : split(names, ' ')) {
        fs::create_directories((folder / name).parent_path());
        FileHandle::openToWrite(folder / name)
            .writeAt(0, name == "trainer_state.json" ? fmt::format(R"({{"global_step": 3, "is": "{}"}})", content)
                                                     : std::string(content));
    }
}

std::vector<fs::path> entriesOf(const fs::path& folder) {
    return {fs::directory_iterator(folder), {}};
}

std::vector<std::string> commandFor(const QString& words, const fs::path& destination) {
    std::vector<std::string> command = split(words.toStdString(), ' ');
    command.insert(command.begin() + 1, {zero2, destination, "--force", "--no-sync"});
    return command;
}

} // namespace

class TestReplacement : public QObject {
    Q_OBJECT

    std::optional<Scratch> m_scratch;
    fs::path m_outputs;
    fs::path m_out;

    /// The one writer that is there then seems to run on another host, which neither signals nor locks reach.
    fs::path disguiseWriter() const {
        const fs::path writer = entriesOf(Staging::folderOf(m_out)).at(0);
        fs::path foreign = writer.parent_path() / "elsewhere+1+1+0";
        fs::rename(writer, foreign);
        return foreign;
    }

private slots:
    void init() {
        m_outputs = m_scratch.emplace() / "outputs";
        m_out = m_outputs / "out";
        fs::create_directory(m_outputs);
    }

    void onlyTheCheckpointIsReplaced_data() {
        QTest::addColumn<QString>("written");
        QTest::addColumn<QString>("stale");
        QTest::addColumn<QString>("kept");
        QTest::newRow("fewer ranks")
            << "latest global_step3/mp_rank_00_model_states.pt global_step3/zero_pp_rank_0_mp_rank_00_optim_states.pt"
            << "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt global_step3/shardscope_rank_1.safetensors "
               "global_step3/zero/optimizer_state.pt global_step3/zero/w/fp32.pt latest_universal"
            << "global_step3/eval.json global_step9/mp_rank_00_model_states.pt model.safetensors optimizer.pt "
               ".git/HEAD";
        QTest::newRow("universal") << "latest_universal s/mp_rank_00_model_states.pt s/zero/optimizer_state.pt"
                                   << "latest s/zero/gone/fp32.pt s/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"
                                   << "s/notes.txt zero/mine.txt";
        QTest::newRow("model folder")
            << "model-00001-of-00001.safetensors model.safetensors.index.json"
            << "model.safetensors model-00002-of-00002.safetensors pytorch_model.bin pytorch_model.bin.index.json "
               "pytorch_model-00001-of-00002.bin adapter_model.safetensors adapter_config.json optimizer.pt latest "
               ".metadata __0_0.distcp a.ort.pt"
            << "config.json README.md ema.safetensors model.fp16.safetensors checkpoint-5/model.safetensors";
        QTest::newRow("DCP") << ".metadata __0_0.distcp" << "__1_0.distcp common.pt metadata.json"
                             << "model.safetensors step-2/__1_0.distcp";
        QTest::newRow("ONNX Runtime") << "a.ZeRO.0.0.ort.pt" << "a.ZeRO.0.1.ort.pt a.ZeRO.1.1.ort.pt"
                                      << "b.ort.pt metadata.json";
        QTest::newRow("Trainer")
            << "trainer_state.json scheduler.pt rng_state_0.pth latest global_step3/mp_rank_00_model_states.pt"
            << "rng_state_1.pth rng_state.pth scaler.pt optimizer_0/.metadata pytorch_model_fsdp_0/.metadata "
               "model.safetensors optimizer.bin"
            << "training_args.bin global_step7/mp_rank_00_model_states.pt runs/events";
        QTest::newRow("Trainer under FSDP")
            << "trainer_state.json optimizer_0/__0_0.distcp pytorch_model_fsdp_0/__0_0.distcp"
            << "latest global_step3/mp_rank_00_model_states.pt optimizer_0/__1_0.distcp scheduler.pt"
            << "optimizer_0/notes.txt";
        QTest::newRow("a Trainer's output folder") << "latest global_step3/mp_rank_00_model_states.pt" << ""
                                                   << "trainer_state.json model.safetensors checkpoint-3/latest";
    }

    void onlyTheCheckpointIsReplaced() {
        QFETCH(QString, written);
        QFETCH(QString, stale);
        QFETCH(QString, kept);
        for (const QString& names : {written, stale, kept})
            put(m_out, names.toStdString(), "old");
        const fs::path wanted = *m_scratch / "wanted";
        put(wanted, kept.toStdString(), "old");
        put(wanted, written.toStdString(), "new");
        {
            Staging staging(m_out);
            put(staging.output(), written.toStdString(), "new");
            staging.commit(replacingCheckpoint(3), false);
        }
        const auto listed = [](const fs::path& folder) {
            std::string text;
            for (const auto& [name, content] : contentsOf(folder))
                text += fmt::format("{}={}\n", name.string(), content);
            return text;
        };
        QVERIFY2(listed(m_out) == listed(wanted), listed(m_out).c_str());
        QCOMPARE(entriesOf(m_outputs).size(), 1U);
    }

    void aFolderIsNeverReplacedByAFile() {
        put(m_out, "latest/precious", "mine");
        const Outcome outcome = runShardscope(commandFor("reshape --dp 2", m_out));
        QCOMPARE(outcome.status, 2);
        VERIFY_CONTAINS(outcome.errors, "latest is a folder");
        QCOMPARE(readFile(m_out / "latest/precious"), "mine");
        QCOMPARE(entriesOf(m_out).size(), 1U);
    }

    void aLinkLeadsToTheFolderThatIsMeant() {
        put(*m_scratch / "large disk", "notes.txt", "mine");
        fs::create_directory_symlink(*m_scratch / "large disk", m_out);
        QCOMPARE(runShardscope(commandFor("reshape --dp 2", m_out)).status, 0);
        QVERIFY(fs::is_symlink(m_out) && fs::exists(m_out / "notes.txt") && passesVerify(*m_scratch / "large disk"));
    }

    void aDryRunNamesWhatWouldGo() {
        QCOMPARE(runShardscope(commandFor("reshape --dp 3", m_out)).status, 0);
        put(m_out, "tokenizer.json", "{}");
        const Contents before = contentsOf(m_out);
        VERIFY_CONTAINS(runShardscope(commandFor("reshape --dp 2 --dry-run", m_out)).output,
                        "deletes its global_step3/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt\n");
        QVERIFY(contentsOf(m_out) == before);
    }

    void killedAmongOtherFiles_data() {
        QTest::addColumn<QString>("first");
        QTest::addColumn<QString>("second");
        QTest::addColumn<QString>("kept");
        QTest::addColumn<bool>("atomic");
        QTest::newRow("beside the tag") << "reshape --dp 3" << "reshape --dp 2" << "notes.txt global_step9/x" << true;
        QTest::newRow("NFS") << "reshape --dp 3" << "reshape --dp 2" << "notes.txt" << false;
        QTest::newRow("NFS, all of it") << "reshape --dp 3 --format dcp" << "reshape --dp 2 --format dcp" << ""
                                        << false;
        QTest::newRow("in the tag") << "reshape --dp 3" << "reshape --dp 2" << "global_step3/notes.txt" << false;
        QTest::newRow("DCP") << "reshape --dp 3 --format dcp" << "reshape --dp 2 --format dcp" << "notes.txt" << false;
        QTest::newRow("model folder") << "merge --max-shard-size 8K" << "merge --max-shard-size 8K --dtype bf16"
                                      << "README.md" << false;
    }

    void killedAmongOtherFiles() {
        QFETCH(QString, first);
        QFETCH(QString, second);
        QFETCH(QString, kept);
        QFETCH(bool, atomic);
        const fs::path oldOne = *m_scratch / "old";
        const fs::path newOne = *m_scratch / "new";
        for (const auto& [words, folder] : {std::pair(first, oldOne), {second, newOne}}) {
            QCOMPARE(runShardscope(commandFor(words, folder)).status, 0);
            put(folder, kept.toStdString(), "mine");
        }
        const auto isEither = [old = contentsOf(oldOne), wanted = contentsOf(newOne)](const Contents& found) {
            return found == old || found == wanted;
        };
        fs::copy(oldOne, m_out, fs::copy_options::recursive);
        TracedRun run(commandFor(second, m_out), *m_scratch / "log",
                      {.cannotExchangeNames = std::string_view(QTest::currentDataTag()).starts_with("NFS")});
        int between = 0;
        for (const fs::path& state : run.statesOf(m_outputs)) {
            fs::remove_all(m_outputs);
            fs::rename(state, m_outputs);
            const std::string where = state.filename();
            for (const std::string& name : split(kept.toStdString(), ' '))
                QVERIFY2(name.empty() || fs::exists(m_out / name), where.c_str());
            if (!isEither(contentsOf(m_out))) {
                ++between;
                // A model's shards are whole without their index.
                QVERIFY2(!passesVerify(m_out) || ask(DiffRequest{refOf(m_out), refOf(oldOne)}).identical ||
                             ask(DiffRequest{refOf(m_out), refOf(newOne)}).identical,
                         where.c_str());
            }
            {
                const Staging nextWriter(m_out);
            }
            QVERIFY2(isEither(contentsOf(m_out)), where.c_str());
            QCOMPARE(entriesOf(m_outputs).size(), 1U);
        }
        QVERIFY(contentsOf(m_out) == contentsOf(newOne));
        QCOMPARE(between == 0, atomic);
    }

    void writersWhoCannotSeeEachOtherPublishNoMixture() {
        put(m_out, "notes.txt", "mine");
        const std::array<const char*, 2> files{".metadata __0_0.distcp __1_0.distcp __2_0.distcp",
                                               ".metadata __0_0.distcp __1_0.distcp"};
        for (int round = 0; round < 20; ++round) {
            std::optional<Staging> first(std::in_place, m_out);
            const fs::path foreign = disguiseWriter();
            std::optional<Staging> second(std::in_place, m_out);
            fs::rename(foreign, first->output().parent_path());
            put(first->output(), files[0], "first");
            put(second->output(), files[1], "second");
            std::string error;
            {
                const std::jthread other(
                    [&] { error = errorOf([&] { first->commit(replacingCheckpoint(std::nullopt), false); }); });
                second->commit(replacingCheckpoint(std::nullopt), false);
            }
            QCOMPARE(error, "");
            Contents found = contentsOf(m_out);
            QCOMPARE(found.erase("notes.txt"), 1U);
            const std::string winner = found.at(".metadata");
            QCOMPARE(found.size(), winner == "first" ? 4U : 3U);
            QVERIFY(std::ranges::all_of(found, [&](const auto& file) { return file.second == winner; }));
        }
        QCOMPARE(entriesOf(m_outputs).size(), 1U);
    }

    void aWriterOnAnotherHostIsLeftAloneUntilItFallsSilent() {
        Staging slow(m_out);
        put(slow.output(), "__0_0.distcp", "slow");
        const fs::path foreign = disguiseWriter();
        QCOMPARE(runShardscope(commandFor("reshape --dp 2", m_out)).status, 0);
        QVERIFY(fs::exists(foreign / "output/__0_0.distcp"));

        fs::last_write_time(foreign / "alive", fs::file_time_type::clock::now() - 1h);
        QCOMPARE(runShardscope(commandFor("reshape --dp 2", m_out)).status, 0);
        QCOMPARE(entriesOf(m_outputs).size(), 1U);

        // The writer was alive after all, and goes on to write the rest.
        put(slow.output(), ".metadata", "slow");
        VERIFY_CONTAINS(errorOf([&] { slow.commit(replacingCheckpoint(std::nullopt), false); }),
                        "took this one for dead");
        QCOMPARE(openCheckpoint(m_out).topology.dp, 2);
    }
};

TEST_CLASS(TestReplacement)
#include "test_replacement.moc"
