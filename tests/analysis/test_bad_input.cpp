#include "engine/containers/pickle.h"
#include "engine/containers/safetensors_file.h"
#include "engine/containers/torch_file.h"
#include "engine/formats/open.h"
#include "tests/fixtures/planting.h"
#include "tests/fuzz/targets.h"

#include <sys/stat.h>

using namespace shardscope;
using namespace shardscope::testing;
using namespace std::string_literals;

namespace {

std::string repeated(std::string_view text, int times) {
    std::string all;
    while (times-- > 0)
        all += text;
    return all;
}

std::string pickleError(std::string_view pickle) {
    return errorOf([&] { py::writePickle(py::parsePickle(pickle)); });
}

std::string safetensorsWith(std::string_view header, std::size_t dataBytes = 0) {
    std::string file;
    appendLittle<Index>(file, std::ssize(header));
    return file.append(header).append(dataBytes, '\0');
}

/// The result is a torch.save file of one float, viewed with the given shape and strides, which are pickled tuples.
std::string viewOfOneFloat(std::string_view shape, std::string_view strides) {
    const std::string archive =
        readFile(checkpointCase("universal-from-3d") / "global_step3_universal/zero/1.input_layernorm.bias/step.pt");
    std::string pickle = fuzz::pickleIn(archive);
    return fuzz::withPickle(archive, pickle.replace(pickle.find("))"), 2, std::string(shape).append(strides)));
}

/// The name "embed.weight" becomes `name` in every file.
fs::path withTensorNamed(const Scratch& scratch, const std::string& name) {
    fs::path copy = scratch.copy(zero2, "deep/inside/source");
    std::string pickled = "X";
    appendLittle<std::uint32_t>(pickled, static_cast<std::uint32_t>(name.size()));
    for (const fs::directory_entry& entry : fs::directory_iterator(copy / "global_step3"))
        while (fuzz::pickleIn(readFile(entry.path())).find("X\x0c\0\0\0"s + "embed.weight") != std::string::npos)
            editPickle(entry.path(), "X\x0c\0\0\0"s + "embed.weight", pickled + name);
    return copy;
}

} // namespace

class TestBadInput : public QObject {
    Q_OBJECT

private slots:
    void fuzzTargets_data() {
        QTest::addColumn<int>("target");
        int index = 0;
        for (const fuzz::Target& target : fuzz::allTargets())
            QTest::newRow(std::string(target.name).c_str()) << index++;
    }

    /// A crash, or any exception but Error, fails this.
    void fuzzTargets() {
        QFETCH(int, target);
        const fuzz::Target chosen = fuzz::allTargets().at(target);
        int accepted = 0;
        for (const std::string& seed : chosen.seeds()) {
            accepted += chosen.run(seed) ? 1 : 0;
            for (std::size_t length = 0; length < seed.size(); length += seed.size() / 7 + 1)
                chosen.run(std::string_view(seed).substr(0, length));
        }
        QVERIFY(accepted > 0);
        const std::vector<std::string> corpus = chosen.corpus();
        QVERIFY(!corpus.empty());
        for (const std::string& input : corpus)
            chosen.run(input);
    }

    void picklesCannotGrowOrNestWithoutBound() {
        VERIFY_CONTAINS(pickleError(repeated("]", 100'000) + repeated("a", 99'999) + "."), "nests deeper");
        VERIFY_CONTAINS(pickleError("]" + repeated("2\x86", 60) + "."), "repeats its own contents");
        VERIFY_CONTAINS(pickleError("Nr\xff\xff\xff\x7f."), "memo index");
        VERIFY_CONTAINS(pickleError("\x8d\xff\xff\xff\xff\xff\xff\xff\x7f"), "cut short");
        QCOMPARE(pickleError("]q\x01h\x01"s + "a."), ""); // This list holds itself.
    }

    void aPickledCallIsNeverMade() {
        const Scratch scratch;
        const std::string marker = scratch / "called";
        std::string call = "\x80\x02}X\x01\0\0\0wcos\nmkdir\nX"s;
        appendLittle<std::uint32_t>(call, static_cast<std::uint32_t>(marker.size()));
        replaceFile(scratch / "model.pt", fuzz::withPickle(viewOfOneFloat(")", ")"), call + marker + "\x85Rs."));
        VERIFY_CONTAINS(runShardscope({"inspect", scratch / "model.pt", "--json"}).output, "os.mkdir");
        QVERIFY(!fs::exists(marker));
    }

    void shapesCannotExceedTheirStorage() {
        const auto errorIn = [](const std::string& file) { return errorOf([&] { readTorchFile(ByteSource(file)); }); };
        const std::string huge = "\x8a\x08\0\0\0\0\0\0\0\x20"s;
        QCOMPARE(errorIn(viewOfOneFloat("K\x01\x85", "K\x01\x85")), "");
        VERIFY_CONTAINS(errorIn(viewOfOneFloat("K\x02\x85", "K\x01\x85")), "needs 8 bytes");
        VERIFY_CONTAINS(errorIn(viewOfOneFloat(huge + huge + "\x86", "K\x01K\x01\x86")), "overflows");
        VERIFY_CONTAINS(errorIn(viewOfOneFloat("K\x09\x85", huge + "\x85")), "overflows");
        VERIFY_CONTAINS(errorIn(viewOfOneFloat("K\x02\x85", "J\xff\xff\xff\xff\x85")), "strides");
    }

    void oneValueCannotPoseAsTerabytes() {
        const Scratch scratch;
        replaceFile(scratch / "model.pt", viewOfOneFloat("\x8a\x06\0\0\0\0\0\x01\x85"s, "K\0\x85"s));
        for (const char* command : {"verify", "doctor"}) {
            const Outcome outcome = runShardscope({command, scratch / "model.pt"}, 60);
            QCOMPARE(outcome.status, 2);
            VERIFY_CONTAINS(outcome.errors, "limit");
        }
        replaceFile(scratch / "model.pt", viewOfOneFloat("M\0\x40\x85"s, "K\0\x85"s));
        QCOMPARE(ask(StatisticsRequest{refOf(scratch / "model.pt")}).totals.at(0).summary.mean, 3);
    }

    void safetensorsHeadersAreLimited() {
        const auto errorIn = [](const std::string& file) {
            return errorOf([&] { readSafetensors(ByteSource(file)); });
        };
        VERIFY_CONTAINS(errorIn("\xff\xff\xff\xff\0\0\0\0{}"s), "limit");
        VERIFY_CONTAINS(errorIn(safetensorsWith("{\"w\":" + repeated("[", 100'000))), "200");
        VERIFY_CONTAINS(
            errorIn(safetensorsWith(R"({"w":{"dtype":"F32","shape":[4611686018427387905],"data_offsets":[0,4]}})", 4)),
            "overflows");
        VERIFY_CONTAINS(
            errorIn(safetensorsWith(
                R"({"w":{"dtype":"U8","shape":[4],"data_offsets":[0,4]},"v":{"dtype":"U8","shape":[4],"data_offsets":[2,6]}})",
                6)),
            "overlaps");
    }

    void positionsInDcpKeysCannotAllocateMuch() {
        const Scratch scratch;
        const std::string chunk = viewOfOneFloat(")", ")");
        replaceFile(scratch / "__0_0.distcp", chunk);
        const auto errorWithLists = [&](std::size_t depth) {
            py::List path(depth + 1, py::Value(400'000));
            path.front() = "key";
            const py::Value place =
                py::makeDict({{"relative_path", "__0_0.distcp"}, {"offset", 0}, {"length", chunk.size()}});
            const py::Value index = py::makeDict({{"fqn", "key"}});
            replaceFile(scratch / ".metadata",
                        py::writePickle(py::makeDict({{"state_dict_metadata", py::makeDict({{"key", py::makeDict()}})},
                                                      {"planner_data", py::makeDict({{"key", py::makeTuple(path)}})},
                                                      {"storage_data", py::makeDict({{index, place}})}})));
            return errorOf([&] { openCheckpoint(scratch.path()); });
        };
        QCOMPARE(errorWithLists(1), "");
        VERIFY_CONTAINS(errorWithLists(90), "limit");
    }

    void rankCountsAreLimited() {
        const Scratch scratch;
        const Outcome tooMany =
            runShardscope({"reshape", zero2, scratch / "new", "--dp", "2000000000", "--dry-run"}, 60);
        QCOMPARE(tooMany.status, 2);
        const fs::path copy = scratch.copy(zero2);
        fs::copy_file(copy / "global_step3/mp_rank_00_model_states.pt",
                      copy / "global_step3/bf16_zero_pp_rank_999999999_mp_rank_999999999_optim_states.pt");
        QCOMPARE(runShardscope({"verify", copy}, 60).status, 1);
    }

    void aPipeWithAShardsNameDoesNotHang() {
        const Scratch scratch;
        const fs::path shard = scratch.copy(zero2) / "global_step3/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt";
        fs::remove(shard);
        QCOMPARE(::mkfifo(shard.c_str(), 0600), 0);
        QCOMPARE(runShardscope({"verify", shard.parent_path(), "--deep"}, 60).status, 1);
    }

    void tensorNamesStayInsideTheDestination_data() {
        QTest::addColumn<QString>("name");
        for (const char* name : {"../../../../escaped", "..", "a/b", ""})
            QTest::addRow("'%s'", name) << name;
    }

    void tensorNamesStayInsideTheDestination() {
        QFETCH(QString, name);
        const Scratch scratch;
        const fs::path source = withTensorNamed(scratch, name.toStdString());
        QCOMPARE(runShardscope({"verify", source}).status, 0);
        const Outcome outcome =
            runShardscope({"reshape", source, scratch / "deep/inside/new", "--format", "universal", "--allow-loss"});
        QVERIFY2(outcome.status == 2, outcome.errors.c_str());
        for (const fs::directory_entry& entry : fs::recursive_directory_iterator(scratch.path()))
            QVERIFY2(entry.is_directory() || entry.path().string().starts_with(source.string()), entry.path().c_str());
    }

    void tagsAndIndexEntriesStayInsideTheSource() {
        const Scratch scratch;
        const fs::path elsewhere = scratch.copy(zero2 / "global_step3", "elsewhere");
        const fs::path weights = scratch.copy(zero2.parent_path() / "expected.safetensors", "secret.safetensors");
        fs::create_directory(scratch / "save");
        fs::create_directory(scratch / "model");
        for (const std::string& tag : {"../elsewhere"s, elsewhere.string()}) {
            replaceFile(scratch / "save/latest", tag);
            QCOMPARE(runShardscope({"inspect", scratch / "save"}).status, 2);
            QCOMPARE(runShardscope({"latest", scratch / "save"}).output, "");
        }
        for (const std::string& file : {"../secret.safetensors"s, weights.string()}) {
            replaceFile(scratch / "model/model.safetensors.index.json",
                        toText(Json::Object{{"weight_map", Json::Object{{"gain", file}}}}));
            VERIFY_CONTAINS(runShardscope({"verify", scratch / "model"}).output, "outside its folder");
        }
        const fs::path dcp = scratch.copy(checkpointCase("dcp-fsdp2-dp3"), "dcp");
        fs::rename(dcp / "__1_0.distcp", scratch / "_0.distcp");
        std::string metadata = readFile(dcp / ".metadata");
        for (std::size_t at = 0; (at = metadata.find("__1_0.distcp")) != std::string::npos;)
            metadata.replace(at, 3, "../");
        replaceFile(dcp / ".metadata", metadata);
        const Outcome outcome = runShardscope({"verify", dcp});
        QVERIFY(outcome.status > 0);
        VERIFY_CONTAINS(outcome.output + outcome.errors, "outside its folder");
    }

    void controlCharactersNeverReachTheTerminal() {
        const Scratch scratch;
        const std::string name = "evil\x1b]0;title\x07\r\xc2\x9b"s + "2J\nforged\u2028\xe2\x80\xae";
        const fs::path source = scratch / "saves\nforged";
        fs::rename(withTensorNamed(scratch, name), source);
        plant(source, name, "master", {0, 1}, [](float) { return NAN; });
        for (std::vector<std::string> command :
             std::vector<std::vector<std::string>>{{"inspect"},
                                                   {"inspect", "--stats", "--histogram"},
                                                   {"inspect", "--tensor", name},
                                                   {"inspect", "--tensor", name + "!"},
                                                   {"verify", "--deep"},
                                                   {"doctor", "--layers"},
                                                   {"diff", zero2},
                                                   {"merge", scratch / "out.pt"}}) {
            command.insert(command.begin() + 1, source);
            for (const bool json : {false, true}) {
                command.insert(command.end(), json ? 1 : 0, "--json");
                const Outcome outcome = runShardscope(command);
                const std::string text = outcome.output + outcome.errors;
                VERIFY_CONTAINS(text, "evil");
                for (const char* raw : {"\x1b", "\x07", "\r", "\x9b", "\nforged", "\xe2\x80"})
                    QVERIFY2(text.find(raw) == std::string::npos, text.c_str());
            }
        }
    }

    void aPathCannotForgeALine() {
        const Scratch scratch;
        const fs::path saves = scratch.copy(zero2, "saves\nforged");
        const Outcome latest = runShardscope({"latest", saves});
        QCOMPARE(latest.output, "");
        VERIFY_CONTAINS(latest.errors,
                        "saves\\x0aforged/global_step3, and its path has a control character; rename it");
        QCOMPARE(runShardscope({"latest", saves, "--json"}).json()["path"].string(), (saves / "global_step3").string());

        fs::remove(saves / "global_step3/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt");
        VERIFY_CONTAINS(runShardscope({"reshape", saves, scratch / "out"}).errors,
                        "saves\\x0aforged/global_step3 is not whole:\n  ");
        replaceFile(scratch / "x\nforged", "");
        for (const std::vector<std::string>& command :
             std::vector<std::vector<std::string>>{{"inspect", scratch / "x\nforged"},
                                                   {"inspect", scratch / "absent\nforged"},
                                                   {"inspect", zero2, "extra\nforged"},
                                                   {"status", scratch / "absent\nforged"},
                                                   {"train", scratch / "absent\nforged", "--out", scratch / "run"},
                                                   {"merge", zero2, saves},
                                                   {"latest", saves},
                                                   {"verify", saves}}) {
            const Outcome outcome = runShardscope(command);
            const std::string text = outcome.output + outcome.errors;
            VERIFY_CONTAINS(text, "\\x0aforged");
            QVERIFY2(text.find("\nforged") == std::string::npos, text.c_str());
        }
    }
};

TEST_CLASS(TestBadInput)
#include "test_bad_input.moc"
