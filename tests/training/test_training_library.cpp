#include "app/worker/token_file.h"
#include "engine/support/process.h"
#include "engine/support/text.h"
#include "tests/fixtures/testing.h"
#include "tests/training/saved_values.h"

#include <numeric>
#include <set>

using namespace shardscope;
using namespace shardscope::testing;
using namespace shardscope::training;
using namespace std::chrono_literals;

namespace {

/// This returns what the program printed, and throws if it failed.
std::string onRanks(int ranks, const fs::path& program, const std::vector<std::string>& arguments) {
    ProcessOptions options{.arguments = {"mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np",
                                         std::to_string(ranks), programPath().parent_path() / ".." / program},
                           .environment = {{"OMPI_MCA_plm", "isolated"},
                                           {"OMPI_MCA_oob_tcp_if_include", "lo"},
                                           {"OMPI_MCA_pml", "ob1"},
                                           {"OMPI_MCA_btl", "self,vader"},
                                           {"OMPI_MCA_mpi_yield_when_idle", "1"}}};
    options.arguments.insert(options.arguments.end(), arguments.begin(), arguments.end());
    const CapturedOutput output = runAndCapture(options, 300s);
    if (!output.status || !output.status->succeeded())
        fail("{}", output.text);
    return output.text;
}

/// The probe prints lines of the form "label number".
std::map<std::string, double> probe(int ranks, std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(), "cpu");
    std::map<std::string, double> figures;
    for (const std::string& line : split(onRanks(ranks, "tests/bin/training_probe", arguments), '\n'))
        if (const std::vector<std::string> words = split(line, ' '); words.size() == 2)
            figures[words[0]] = std::stod(words[1]);
    return figures;
}

/// The compressed average still lacks the workers' mean error plus the servers' error.
SavedValues owedToTheMean(const fs::path& tagFolder, int ranks) {
    SavedValues owed;
    for (const auto& [name, size] : std::map<std::string, std::size_t>{{"single", 1}, {"matrix", 77}, {"rare", 9}}) {
        std::vector<float>& sum = owed[name] = std::vector<float>(size);
        std::size_t served = 0;
        for (int rank = 0; rank < ranks; ++rank) {
            SavedValues side = savedValues(tagFolder / fmt::format("shardscope_rank_{}.safetensors", rank));
            for (std::size_t at = 0; at < size; ++at)
                sum[at] += side["worker_error." + name].at(at) / static_cast<float>(ranks);
            for (const float error : side["server_error." + name])
                if (served < size)
                    sum[served++] += error;
        }
    }
    return owed;
}

template <class Id>
std::string countingIds(Index count) {
    std::vector<Id> ids(count);
    std::iota(ids.begin(), ids.end(), Id{0});
    return {reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(Id)};
}

std::string numpyFile(std::string_view type, std::string_view shape, const std::string& data) {
    const std::string header = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': {}, }}\n", type, shape);
    return std::string("\x93NUMPY\x01\x00", 8) + static_cast<char>(header.size()) + '\0' + header + data;
}

} // namespace

class TestTrainingLibrary : public QObject {
    Q_OBJECT

private slots:
    void reproducesDeepSpeedsTrajectories_data() {
        QTest::addColumn<QString>("optimizer");
        QTest::addColumn<int>("ranks");
        for (const char* optimizer : {"OnebitAdam", "OnebitLamb", "ZeroOneAdam"})
            for (const int ranks : {3, 4})
                QTest::addRow("%s-w%d", optimizer, ranks) << optimizer << ranks;
    }

    void reproducesDeepSpeedsTrajectories() {
        QFETCH(QString, optimizer);
        QFETCH(int, ranks);
        const fs::path file = dataPath("onebit") / (std::string(QTest::currentDataTag()) + ".safetensors");
        const double difference = probe(ranks, {"replay", file}).at(optimizer.toStdString());
        QVERIFY2(difference <= 1e-5, std::to_string(difference).c_str());
    }

    void awkwardModelsTrainAlikeAtEveryStageAndResumeExactly_data() {
        QTest::addColumn<int>("ranks");
        QTest::newRow("one rank") << 1;
        QTest::newRow("three ranks") << 3;
    }

    void awkwardModelsTrainAlikeAtEveryStageAndResumeExactly() {
        QFETCH(int, ranks);
        const Scratch scratch;
        const std::map<std::string, double> figures = probe(ranks, {"awkward", scratch.path()});
        QCOMPARE(figures.size(), 22U);
        for (const auto& [label, difference] : figures)
            QVERIFY2(difference <= (label.ends_with("resumed") ? 0 : 1e-6), label.c_str());
    }

    void compressionErrorKeepsItsEffectOnOtherRanks_data() {
        QTest::addColumn<bool>("fromSample");
        QTest::newRow("from 3 ranks at stage 0 to 2 at stage 1") << false;
        QTest::newRow("from the sample of 2 ranks at stage 1 to 3 at stage 0") << true;
    }

    void compressionErrorKeepsItsEffectOnOtherRanks() {
        QFETCH(bool, fromSample);
        const Scratch scratch;
        const int oldRanks = fromSample ? 2 : 3;
        const int newRanks = fromSample ? 3 : 2;
        if (fromSample)
            scratch.copy(dataPath("training/onebit-adam-zero1-v1"), "before");
        else
            probe(oldRanks, {"redistribute", scratch.path(), "0"});
        probe(newRanks, {"redistribute", scratch.path(), fromSample ? "0" : "1"});
        QCOMPARE(distance(savedValues(scratch / "before"), savedValues(scratch / "after")), 0.0);
        const SavedValues before = owedToTheMean(scratch / "before/global_step8", oldRanks);
        QVERIFY(std::abs(std::ranges::max(before.at("matrix"))) > 1e-4);
        QVERIFY(distance(before, owedToTheMean(scratch / "after/global_step8", newRanks)) < 1e-7);
    }

    void theExampleLearnsAndSaves() {
        const Scratch scratch;
        const std::vector<std::string> lines =
            split(trimmed(onRanks(2, "examples/own_module", {scratch.path()})), '\n');
        const auto damageIn = [](const std::string& line) { return std::stod(line.substr(line.rfind(' '))); };
        QVERIFY(damageIn(lines.back()) < damageIn(lines.front()) / 20);
        const Layout saved = openCheckpoint(scratch.path());
        QCOMPARE(saved.topology.zeroStage, 3);
        QCOMPARE(saved.find("second.up.weight")->shape, (Shape{32, 4}));
    }

    void everyEpochVisitsEveryWindowInItsOwnOrder() {
        const Scratch scratch;
        replaceFile(scratch / "ids.BIN", countingIds<std::uint16_t>(37 * 4 + 1));
        RunConfig config;
        config.model.vocabulary = 1000;
        config.data = {scratch / "ids.BIN", scratch / "ids.BIN", 4};
        const Batches batches(config);
        std::set<Index> starts;
        const std::vector<Index> epoch = batches.training(37, 37).tokens;
        for (std::size_t at = 0; at < epoch.size(); at += 5) {
            QCOMPARE(epoch[at + 4], epoch[at] + 4);
            starts.insert(epoch[at]);
        }
        QCOMPARE(starts.size(), 37U);
        QVERIFY(epoch != batches.training(0, 37).tokens);
        QCOMPARE(batches.training(40, 1).tokens, std::vector(epoch.begin() + 15, epoch.begin() + 20));
    }

    void heldOutTokensAreNeverTrainedOn() {
        const Scratch scratch;
        replaceFile(scratch / "ids.npy", numpyFile("<i8", "(20, 50)", countingIds<std::int64_t>(1000)));
        RunConfig config;
        config.model.vocabulary = 1000;
        config.data = {.train = scratch / "ids.npy", .sequenceLength = 8};
        const Batches batches(config);
        QCOMPARE(std::ranges::max(batches.training(0, 5000).tokens), 949);
        QCOMPARE(batches.validationSequences(), 6);
        QCOMPARE(std::ranges::min(batches.validation(0, 6).tokens), 950);
    }

    void aByteOrderMarkIsNoPartOfTheText() {
        const Scratch scratch;
        replaceFile(scratch / "text.txt", "\xEF\xBB\xBFhi");
        const TokenFile file(scratch / "text.txt", 2, 256);
        std::vector<Index> ids(file.size());
        file.read(0, ids);
        QCOMPARE(ids, (std::vector<Index>{'h', 'i'}));
    }

    void unusableTokenFilesAreRefusedWithTheCause() {
        const Scratch scratch;
        const auto errorWith = [&](const std::string& content) {
            replaceFile(scratch / "ids.npy", content);
            std::vector<Index> ids(2);
            return errorOf([&] { TokenFile(scratch / "ids.npy", 2, 256).read(0, ids); });
        };
        QCOMPARE(errorWith(numpyFile("|u1", "(2,)", "\x01\xff")), std::string());
        VERIFY_CONTAINS(errorWith(numpyFile("|i1", "(2,)", "\x01\xff")), "holds the token -1 at byte");
        VERIFY_CONTAINS(errorWith(numpyFile("<u2", "(2,)", "\x01\x01\x01\x01")), "the token 257");
        VERIFY_CONTAINS(errorWith(numpyFile("<f4", "(2,)", "12345678")), "little-endian integers");
        VERIFY_CONTAINS(errorWith(numpyFile("<u4", "(3,)", "12345678")), "cut short");
        VERIFY_CONTAINS(errorWith("plain text, misnamed"), "is no NumPy file");
    }
};

TEST_CLASS(TestTrainingLibrary)
#include "test_training_library.moc"
