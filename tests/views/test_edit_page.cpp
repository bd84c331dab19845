// These tests go from a finding to a written checkpoint in the real window.

#include "tests/fixtures/planting.h"
#include "tests/fixtures/run_fixtures.h"
#include "tests/views/driver.h"
#include "views/inspector/edit_menu.h"

#include <QApplication>
#include <QLineEdit>

#include <cmath>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

std::string editsIn(Driver& driver) {
    std::string kinds;
    for (const Edit& edit : driver.selection().checkpoint().edits)
        kinds += nameOf(edit.edit) + ' ';
    return kinds;
}

void writeEdits(Driver& driver, const fs::path& destination) {
    driver.type("edit_destination", QString::fromStdString(destination));
    driver.click("write_edits");
    driver.waitFor([&] { return driver.window.findChild<QWidget*>("resume_edited"); }, "the job to end");
    driver.settle();
}

} // namespace

class TestEditPage : public QObject {
    Q_OBJECT
    Scratch m_home;

private slots:
    void initTestCase() { useHome(m_home.path()); }

    void aFixShowsInEveryViewBeforeItIsWritten() {
        const Scratch scratch;
        const fs::path bad = scratch.copy(zero2);
        plant(bad, "embed.weight", role::expAvgSq, {5, 9}, [](float) { return NAN; });
        Driver driver(bad, "optimizer");
        VERIFY_CONTAINS(driver.textIn("findings"), "4 NaN");
        driver.click("fix");
        QCOMPARE(editsIn(driver), "repair_moments ");
        QVERIFY(driver.textIn({}).find("4 NaN") == std::string::npos);
        VERIFY_CONTAINS(driver.textIn("edited"), "after 1 edit. Nothing is written yet");
        for (const char* view : {"shards", "partitions", "tensor", "reshape", "edit"}) {
            driver.window.showView(view);
            driver.settle();
            QCOMPARE(driver.window.message(), QString());
        }
        VERIFY_CONTAINS(driver.rowsOf("changed_tensors"), "embed.weight");
        driver.click("compare_edits");
        VERIFY_CONTAINS(driver.rowsOf("differences"), "exp_avg_sq");
    }

    void theListIsReorderedUndoneAndWritten() {
        const Scratch scratch;
        Driver driver(zero2, "edit");
        QVERIFY(!driver.find<QPushButton>("write_edits")->isEnabled());
        driver.choose("edit_kind", "Rename");
        driver.type("edit_value", "^gain$=scale\n");
        driver.choose("edit_kind", "Set");
        driver.type("edit_value", "lr=1e-5\n");
        QMenu* menu = makeEditMenu(driver.window.workspace(), "blocks.1.", {}, &driver.window);
        menu->actions().back()->trigger();
        driver.settle();
        QCOMPARE(editsIn(driver), "rename set drop ");
        VERIFY_CONTAINS(driver.rowsOf("edit_list"), "drop 6 tensors");
        driver.clickRow("edit_list", "drop 6");
        driver.click("edit_up");
        driver.click("edit_up");
        QCOMPARE(editsIn(driver), "drop rename set ");
        driver.click("remove_edit");
        driver.click("undo_edit");
        driver.click("undo_edit");
        QCOMPARE(editsIn(driver), "rename drop set ");
        driver.click("redo_edit");
        QCOMPARE(editsIn(driver), "drop rename set ");

        driver.choose("edit_kind", "Drop");
        driver.type("edit_value", "gain\n");
        VERIFY_CONTAINS(driver.window.message().toStdString(), "no tensor matches 'gain'");
        QCOMPARE(editsIn(driver), "drop rename set ");

        writeEdits(driver, scratch / "out");
        VERIFY_CONTAINS(driver.find<QLineEdit>("command")->text().toStdString(), "--drop 'blocks.1.*' --rename");
        const Json written = runShardscope({"inspect", scratch / "out", "--json"}).json();
        QCOMPARE(written["tensor_count"].integer(), 11);
        QCOMPARE(written["groups"].array()[0]["hyperparameters"]["lr"].number(), 1e-5);
    }

    void aRunResumesFromTheAverageOfItsSteps() {
        if (!fs::exists(programPath("shardscope-worker")))
            QSKIP("built without the worker");
        const Scratch scratch;
        const fs::path run = scratch / "run";
        const RunGuard guard(run);
        VERIFY_STATUS(runShardscope({"train", dataPath("../../resources/examples/zero2.json"), "--out", run, "--ranks",
                                     "1", "--device", "cpu", "--until", "4", "--set=steps=6", "--set=save_interval=2",
                                     "--set=model.n_layer=1", "--set=model.n_embd=16"}),
                      0);
        Driver driver(run, "steps");
        QVERIFY(!driver.find<QPushButton>("average_steps")->isEnabled());
        driver.find<QTreeView>("step_list")->selectAll();
        driver.click("average_steps");
        VERIFY_CONTAINS(driver.rowsOf("edit_list"), "over 2 checkpoints");
        writeEdits(driver, scratch / "averaged");
        driver.clickButton("Resume Run");
        QVERIFY(waitFor([&] { return fs::exists(run / "checkpoints/global_step6"); }));
        VERIFY_CONTAINS(readText(run / "attempts/2/attempt.json"), "averaged");
    }
};

TEST_CLASS_WITH(TestEditPage, runTests<TestEditPage, QApplication>)
#include "test_edit_page.moc"
