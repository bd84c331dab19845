// These tests check what the window says of a checkpoint's health, and what it then offers.

#include "tests/fixtures/serve_fixtures.h"
#include "tests/views/driver.h"
#include "views/common/theme.h"
#include "views/common/widgets.h"

#include <QApplication>
#include <QLineEdit>

#include <cmath>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

/// The tensor has 1,000 zeros, and NaN among them at `nanAt`.
fs::path writeStep(const fs::path& folder, std::optional<Index> nanAt = {}) {
    fs::create_directories(folder);
    const Index data = writeZeros(folder / "model.safetensors", {1000});
    if (nanAt)
        overwrite({folder / "model.safetensors", data + 4 * *nanAt}, std::nanf(""));
    return folder;
}

std::string lookOf(Driver& session, const char* banner) {
    return session.find<Banner>(banner)->property("look").toString().toStdString();
}

} // namespace

class TestVerdicts : public QObject {
    Q_OBJECT

    Scratch m_home;

private slots:
    void initTestCase() { useHome(m_home.path()); }

    void greenIsForWhatWasRead() {
        const Scratch scratch;
        Driver session(writeStep(scratch / "model"), "reshape");
        for (const char* banner : {"verdict", "remark"}) {
            QCOMPARE(lookOf(session, banner), "noteBanner");
            VERIFY_CONTAINS(session.textIn(banner), "not checked");
        }
        session.clickButton("Check All");
        for (const char* banner : {"verdict", "remark"})
            QCOMPARE(lookOf(session, banner), "goodBanner");
    }

    void aDivergedCheckpointIsRedAtOnce() {
        const Scratch scratch;
        Driver session(writeStep(scratch / "model", 0), "reshape");
        for (const char* banner : {"verdict", "remark"}) {
            QCOMPARE(lookOf(session, banner), "badBanner");
            VERIFY_CONTAINS(session.textIn(banner), "NaN");
        }
    }

    void stepsSayHowFarTheyWereChecked() {
        const Scratch scratch;
        writeStep(scratch / "step-1");
        writeStep(scratch / "step-2", 999);
        writeStep(scratch / "step-3", 0);
        Driver session(scratch.path(), "steps");
        VERIFY_CONTAINS(session.textIn("newest"), "step-2. Its values are not checked");
        VERIFY_CONTAINS(session.rowsOf("step_list"), "has NaN at [0]");
        VERIFY_CONTAINS(session.rowsOf("step_list"), "step-3  (open)");
        session.click("check_steps");
        session.click("tab_shards");
        session.click("tab_steps");
        QCOMPARE(session.textIn("newest"), "The newest whole checkpoint is step-1.");
        VERIFY_CONTAINS(session.rowsOf("step_list"), "has 1 NaN");
        VERIFY_CONTAINS(session.rowsOf("step_list"), "every byte was checked");
    }

    void whatTheDoctorFindsReachesTheSummary() {
        const Scratch scratch;
        Driver session(writeStep(scratch / "model", 999));
        QCOMPARE(lookOf(session, "verdict"), "noteBanner");
        session.click("tab_optimizer");
        QCOMPARE(lookOf(session, "verdict"), "badBanner");
    }

    void resultsSayWhatWasReadAndWhatLiesBesideIt() {
        const Scratch scratch;
        writeStep(scratch / "run/step-1");
        writeStep(scratch / "run/step-2");
        Driver session(scratch / "run/step-1", "compare");
        Selection& selection = session.selection();
        auto summary = std::make_shared<InspectReply>(selection.summary());
        summary->findings = {{Severity::Warning, "newer_checkpoint", "step-2 is newer"}};
        selection.setCheckpoint(selection.checkpoint(), summary, std::make_shared<CatalogReply>(selection.catalog()));
        session.type("other", (scratch / "run\n").c_str());
        VERIFY_CONTAINS(session.textIn("newer"), "newer checkpoint");
        VERIFY_CONTAINS(session.textIn("comparison"), "there is step-2/model.safetensors");
        VERIFY_CONTAINS(session.textIn("comparison"), "holds 2 checkpoints");
    }

    void aLossyMergeRunsOnceItIsAccepted_data() {
        QTest::addColumn<bool>("damaged");
        QTest::newRow("moments without names") << false;
        QTest::newRow("no optimizer files") << true;
    }

    void aLossyMergeRunsOnceItIsAccepted() {
        QFETCH(bool, damaged);
        const Scratch scratch;
        const fs::path copy = scratch.copy(checkpointCase(damaged ? "zero2-bf16-dp3" : "zero0-fp32-dp2"));
        for (int rank = 0; damaged && rank < 3; ++rank)
            fs::remove(copy / fmt::format("global_step3/bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt", rank));
        Driver session(copy, "reshape");
        session.click("mode_merge");
        if (!damaged)
            session.click("optimizer");
        session.type("destination", (scratch / "out.safetensors").c_str());
        QVERIFY(!session.find<QPushButton>("run")->isEnabled());
        session.clickButton("Allow Dropping");
        VERIFY_CONTAINS(session.find<QLineEdit>("command")->text().toStdString(), "--allow-loss");
        session.click("run");
        session.waitFor([&] { return session.window.workspace().jobs().runningCount() == 0; }, "the job");
        QVERIFY(fs::exists(scratch / "out.safetensors"));
    }

    void theFormFollowsTheFormatAndTakesWhatWeightsAloneLack() {
        const Scratch scratch;
        const fs::path weights = scratch / "model.safetensors";
        QCOMPARE(runShardscope({"merge", checkpointCase("zero2-bf16-dp3"), weights}).status, 0);
        replaceFile(scratch / "names.json", R"({"groups": [["embed.weight"]]})");
        Driver session(weights, "reshape");
        session.click("mode_reshape");
        session.choose("format", "PyTorch DCP");
        QVERIFY(session.textIn({}).find("ZeRO stage") == std::string::npos);
        session.choose("format", "DeepSpeed");
        session.choose("zero_stage", "2");
        QVERIFY(!session.find<QPushButton>("run")->isEnabled());
        session.click("more");
        session.type("names", (scratch / "names.json").c_str());
        session.type("set", "lr=1e-5 betas=0.9,0.99 eps=1e-8 weight_decay=0");
        QVERIFY(session.find<QPushButton>("run")->isEnabled());
        VERIFY_CONTAINS(session.find<QLineEdit>("command")->text().toStdString(), "--set 'lr=1e-5'");
    }

    void aNameStaysOnItsLine() {
        const Scratch scratch;
        Driver session(writeStep(scratch / "run\nforged" / "step\nforged", 0));
        for (const char* view : {"shards", "tensor", "optimizer", "reshape", "start"}) {
            session.window.showView(view);
            session.settle();
            const std::string text = session.textIn({}) + session.window.windowTitle().toStdString();
            VERIFY_CONTAINS(text, "run\\x0aforged");
            QVERIFY2(text.find("\nforged") == std::string::npos, text.c_str());
        }
        session.window.workspace().open(scratch / "absent\nforged");
        session.settle();
        VERIFY_CONTAINS(session.window.message().toStdString(), "absent\\x0aforged");
    }
};

TEST_CLASS_WITH(TestVerdicts, runTests<TestVerdicts, QApplication>)
#include "test_verdicts.moc"
