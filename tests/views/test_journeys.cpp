// Each of these tests does a user's job in the real window, and counts the clicks that it takes.

#include "tests/fixtures/planting.h"
#include "tests/fixtures/run_fixtures.h"
#include "tests/views/driver.h"
#include "views/console/step_chart.h"
#include "views/inspector/distributions.h"
#include "views/inspector/heatmap.h"

using namespace shardscope;
using namespace shardscope::testing;

namespace {

void waitUntilFinished(Driver& driver, const fs::path& run, Index attempt) {
    driver.waitFor([&] { return driver.window.currentPage()->objectName() == "run"; }, "the run's view");
    if (!waitFor([&] { return statusOfRun(run)["attempt"] == attempt && statusOfRun(run)["state"] == "finished"; }))
        fail("the run did not finish: {}", toText(statusOfRun(run)));
    driver.waitFor([&] { return driver.textIn("state") == "Finished"; }, "the end");
}

} // namespace

class TestJourneys : public QObject {
    Q_OBJECT
    Scratch m_home;

    static void clickStep(Driver& driver, const char* chart, double step) {
        StepPlot& plot = driver.find<StepChart>(chart)->plot();
        driver.clickAt(&plot, {plot.xAxis->coordToPixel(step), plot.axisRect()->top() + 10.0});
        driver.waitFor([&] { return driver.selection().step().has_value(); }, "the click to count");
        driver.settle();
    }

private slots:
    void initTestCase() {
        qputenv("HOME", m_home.path().c_str());
        useHome(m_home.path());
    }

    void findsAnInjectedFaultAndResumesWithoutIt() {
        if (!fs::exists(programPath("shardscope-worker")))
            QSKIP("built without the worker");
        const Scratch scratch;
        const fs::path run = scratch / "run";
        const RunGuard guard(run);
        const std::string config =
            writeTinyConfig(scratch / "config.json", {"steps=40", "save_interval=5", "model.n_layer=3"});
        VERIFY_STATUS(runShardscope({"train", config, "--out", run, "--until", "22"}), 0);
        // One tensor comes back 300 times too large and with the wrong sign, as after a fault of the memory.
        const std::string tensor = "transformer.h.1.mlp.c_proj.weight";
        VERIFY_STATUS(runShardscope({"merge", run / "checkpoints", scratch / "bad.safetensors"}), 0);
        plant(scratch / "bad.safetensors", tensor, "weight", everyElement, [](float value) { return value * -300; });
        VERIFY_STATUS(runShardscope({"edit", run / "checkpoints", scratch / "spoilt", "--take", tensor, "--from",
                                     scratch / "bad.safetensors"}),
                      0);
        VERIFY_STATUS(runShardscope({"train", "--out", run, "--resume", scratch / "spoilt"}), 0);
        const double spoiltLoss = statusOfRun(run)["loss"].number();

        Driver driver(run);
        VERIFY_CONTAINS(driver.textIn("verdict_on_run"), "at step 23");
        clickStep(driver, "loss", 23);
        QVERIFY2(driver.rowsOf("suspects").starts_with("transformer.h.1|"), driver.rowsOf("suspects").c_str());
        driver.clickRow("suspects", "transformer.h.1");
        QCOMPARE(driver.selection().tensor(), tensor);
        QVERIFY(driver.selection().element() && driver.find<Heatmap>("heatmap")->tile());
        VERIFY_CONTAINS(driver.textIn("lead"), "Fix takes the layer and its moments from step 20");
        driver.clickButton("Resume From Step 20");
        QCOMPARE(driver.clicks(), 3);
        waitUntilFinished(driver, run, 3);
        QVERIFY(driver.textIn("verdict_on_run").starts_with("Healthy"));
        QVERIFY(statusOfRun(run)["loss"].number() < spoiltLoss);
    }

    void fixesTheLayerThatHoldsANanInAFolderOfCheckpoints() {
        const Scratch scratch;
        const fs::path saves = scratch.copy(zero2);
        fs::copy(saves / "global_step3", saves / "global_step4");
        restep(saves / "global_step4", 4);
        plant(saves / "global_step4", "blocks.1.1.weight", "exp_avg", {100, 101}, [](float) { return NAN; });
        Driver driver(saves, "health");
        VERIFY_CONTAINS(driver.textIn("health_verdict"), "The last healthy checkpoint is of step 3");
        QVERIFY(driver.rowsOf("suspects").starts_with("blocks.1|inf|"));
        driver.clickRow("suspects", "blocks.1");
        QCOMPARE(std::tuple(driver.selection().tensor(), driver.selection().role(), driver.selection().element()),
                 std::tuple("blocks.1.1.weight", "exp_avg", 100));
        driver.clickButton("Fix");
        QCOMPARE(driver.selection().checkpoint().edits.size(), 1U);
        driver.click("tab_optimizer");
        QCOMPARE(driver.find<Distributions>("distributions")->reply().steps.size(), 2U);
        QVERIFY(driver.rowsOf("layers").find("blocks.1|") != std::string::npos &&
                driver.textIn("findings").find("NaN") == std::string::npos);
    }

    void comparesThreeRunsOfAFolder() {
        const Scratch scratch;
        for (const int number : {10, 2, 1, 3}) {
            ScriptedRun script(scratch / fmt::format("run-{}", number));
            script.beginAttempt(tinyConfig({fmt::format("optimizer.params.lr={}", number / 100.0)}), 1);
            script.recordSteps(1, 50, [&](Index step) { return number + 1.0 / static_cast<double>(step); });
            script.end(RunState::Finished, 50);
        }
        fs::create_directories(scratch / "broken/attempts/1");
        replaceFile(scratch / "broken/attempts/1/attempt.json", "{");
        replaceFile(scratch / "notes.txt", "no run");
        VERIFY_CONTAINS(runShardscope({"status", scratch.path()}).errors, "holds 5 runs");

        Driver driver(scratch.path());
        const std::string rows = driver.rowsOf("run_table");
        QVERIFY2(rows.starts_with("broken|Unreadable") &&
                     rows.ends_with("run-3|Finished|50|3.02||0.5|0.03\nrun-10|Finished|50|10.02||0.5|0.1\n"),
                 rows.c_str());
        for (const char* name : {"run-2", "run-3", "run-10"})
            driver.clickRow("run_table", name);
        driver.click("overlay");
        QCOMPARE(driver.clicks(), 4);
        const StepChart& loss = *driver.find<StepChart>("loss");
        QCOMPARE(loss.lines().size(), 3U);
        QCOMPARE(driver.rowsOf("run_settings"), "optimizer.params.lr|0.02|0.03|0.1\n");
        StepPlot& plot = loss.plot();
        QTest::mouseMove(&plot, QPoint(qRound(plot.xAxis->coordToPixel(10)), 40));
        VERIFY_CONTAINS(loss.note().toStdString(), "run-3: 3.1");
        driver.choose("axis", "By time");
        QCOMPARE(loss.lines().at(2).curve.steps.back(), 25);
        QTest::keyClick(driver.find<QSlider>("smoothing"), Qt::Key_End);
        QVERIFY(loss.lines()[0].curve.mean.back() > 2.05 && loss.lines()[0].curve.low.back() == 2.02);

        driver.click("tab_runs");
        driver.type("run_filter", "lr=0.01");
        QCOMPARE(std::ranges::count(driver.rowsOf("run_table"), '\n'), 1);
        driver.clickRow("run_table", "run-1", true);
        QCOMPARE(driver.find<StepChart>("loss")->lines().size(), 1U);
    }

    void findsAnyOfHundredsOfScalars() {
        const Scratch scratch;
        Json::Object entry{{"step", 1}, {"loss", 2.5}};
        for (int layer = 0; layer < 300; ++layer)
            entry.emplace_back(fmt::format("{}/layer{}", layer % 2 == 0 ? "even" : "odd", layer), layer);
        replaceFile(scratch / "trainer_state.json", toText(Json::Object{{"log_history", Json::Array{entry}}}));
        Driver driver(scratch.path(), "run");
        QCOMPARE(driver.textIn("scalar_count"), "1 to 12 of 302");
        driver.choose("scalar_group", "odd (150)");
        driver.click("next_scalars");
        QCOMPARE(driver.find<StepChart>("tag/odd/layer25")->lines().at(0).curve.mean.at(0), 25);
        driver.type("scalar_filter", "LAYER299");
        QCOMPARE(driver.find<StepChart>("tag/odd/layer299")->lines().at(0).curve.mean.at(0), 299);
    }

    void launchesAScript() {
        const fs::path run = m_home / "shardscope-runs/run-1";
        const RunGuard guard(run);
        Driver driver;
        driver.click("new_run");
        driver.clickButton("Your Own Command");
        driver.type("command", "echo trained");
        driver.click("start_run");
        QCOMPARE(driver.clicks(), 3);
        waitUntilFinished(driver, run, 1);
        QVERIFY(driver.textIn("verdict_on_run").starts_with("Not checked"));
    }

    void reshapesATrainersFolder() {
        const Scratch scratch;
        Driver driver(dataPath("trainers/zero3"));
        driver.click("tab_reshape");
        driver.type("dp", "3\n");
        driver.type("destination", (scratch / "out").c_str());
        driver.click("run");
        QCOMPARE(driver.clicks(), 2);
        QVERIFY(waitFor([&] { return fs::exists(scratch / "out/trainer_state.json"); }));
        QCOMPARE(runShardscope({"inspect", scratch / "out", "--json"}).json()["topology"]["dp"].integer(), 3);
    }

    void showsHowMegatronsTensorsAreMapped() {
        const Scratch scratch;
        Driver driver(dataPath("trainers/megatron-torch"), "reshape");
        driver.choose("format", "PyTorch DCP");
        VERIFY_CONTAINS(driver.rowsOf("mapping"), "self_attn.k_proj.weight|taken apart by query group");
        driver.choose("shown", "Ranks");
        driver.type("destination", (scratch / "out").c_str());
        driver.click("run");
        QVERIFY(waitFor([&] { return fs::exists(scratch / "out/config.json"); }));
        VERIFY_STATUS(runShardscope({"diff", scratch / "out", dataPath("trainers/megatron-dist")}), 0);
    }

    void namesTheStraggler() {
        const Scratch scratch;
        ScriptedRun script(scratch / "run");
        script.beginAttempt(tinyConfig({"train_batch_size=null"}), 3);
        for (Index step = 1; step <= 10; ++step)
            for (const int rank : {0, 1, 2})
                script.record(rank, {StepEvent{.step = step,
                                               .loss = 1,
                                               .seconds = 1,
                                               .compute = rank == 1 ? 0.9 : 0.4,
                                               .communication = 0.1,
                                               .waiting = rank == 1 ? 0 : 0.5}});
        script.end(RunState::Finished, 10);
        Driver driver(scratch / "run", "timeline");
        VERIFY_CONTAINS(driver.textIn("timeline_verdict"), "Rank 1 is the straggler, and is slow in compute. It was "
                                                           "last in 10 of 10 steps, and the others wait for 50%");
    }

    void launchesABaselineAndJudgesCompressionByIt() {
        if (!fs::exists(programPath("shardscope-worker")))
            QSKIP("built without the worker");
        const Scratch scratch;
        const RunGuard guard(scratch / "run-baseline");
        const std::string config =
            writeTinyConfig(scratch / "config.json", {"optimizer.type=OneBitAdam", "optimizer.params.freeze_step=8",
                                                      "zero_optimization.stage=0"});
        VERIFY_STATUS(runShardscope({"train", config, "--out", scratch / "run", "--ranks", "2"}), 0);
        Driver driver(scratch / "run", "compression");
        QCOMPARE(driver.textIn("freeze_step"), "8");
        VERIFY_CONTAINS(driver.textIn("compression_verdict"), "times less");
        driver.clickButton("Launch a Baseline");
        QVERIFY(waitFor([&] { return driver.textIn("compression_verdict").find("to 20 is") != std::string::npos; }));
        // Up to the freeze, the baseline is the same run.
        const std::vector<ChartLine>& lines = driver.find<StepChart>("compression_loss")->lines();
        QCOMPARE(lines.at(0).curve.mean.at(6), lines.at(1).curve.mean.at(6));
        QVERIFY(lines[0].curve.mean.back() != lines[1].curve.mean.back());
        driver.clickRow("worst_errors", "c_fc.weight");
        QCOMPARE(driver.selection().role(), "worker_error");
    }
};

TEST_CLASS_WITH(TestJourneys, runTests<TestJourneys, QApplication>)
#include "test_journeys.moc"
