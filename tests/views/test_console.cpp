// These tests work the console in the real window, on a real `serve`.

#include "tests/fixtures/run_fixtures.h"
#include "tests/views/driver.h"
#include "views/common/theme.h"
#include "views/console/bar_chart.h"
#include "views/console/step_chart.h"

using namespace shardscope;
using namespace shardscope::testing;

namespace {

/// The step is that of the chart's first line, or 0 while there is none.
double lastStepOf(const StepChart& chart) {
    return chart.lines().empty() || chart.lines()[0].curve.steps.empty() ? 0 : chart.lines()[0].curve.steps.back();
}

std::string configText(Driver& driver) {
    return driver.find<QPlainTextEdit>("config_text")->toPlainText().toStdString();
}

/// Ranks take a while to start on a busy machine.
bool reachesState(Driver& driver, const char* state) {
    return waitFor([&] { return driver.textIn("state") == state || driver.textIn("state") == "Failed"; }) &&
           driver.textIn("state") == state;
}

} // namespace

class TestConsole : public QObject {
    Q_OBJECT
    Scratch m_home;

private slots:
    void initTestCase() {
        qputenv("HOME", m_home.path().c_str());
        for (const char* name : {"XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME"})
            qunsetenv(name);
        applyTheme(false);
    }

    void launchesAndStopsTheUsersOwnCommand() {
        const fs::path run = m_home / "my script's run";
        const RunGuard guard(run);
        Driver driver;
        driver.window.showView("new_run");
        driver.clickButton("Your Own Command");
        driver.settle();
        driver.find<QPlainTextEdit>("command")->setPlainText("echo \"<b>in $(basename \"$PWD\")\" &&\nsleep 600");
        driver.type("chdir", qt(dataPath("runs").string()));
        driver.type("out", qt(run.string()));
        driver.click("start_run");
        QVERIFY2(reachesState(driver, "Running"), driver.textIn({}).c_str());
        QVERIFY(waitFor([&] { return driver.find<QPlainTextEdit>("output")->toPlainText() == "<b>in runs\n"; }));
        driver.click("stop");
        QVERIFY(reachesState(driver, "Stopped"));
        driver.click("resume");
        QVERIFY(reachesState(driver, "Running"));
        QCOMPARE(runShardscope({"stop", run, "--json"}).json()["attempt"].integer(), 2);
    }

    void anAlertLeadsToItsLayer() {
        Driver driver(dataPath("runs/script-v1"));
        VERIFY_CONTAINS(driver.textIn("verdict_on_run"), "at step 24; it began in the output of blocks.2");
        QTabBar& tabs = *driver.find<QTabBar>("qt_tabwidget_tabbar");
        driver.clickAt(&tabs, tabs.tabRect(1).center());
        driver.clickRow("run_alerts", "blocks.2", true);
        driver.waitFor([&] { return driver.textIn("layers_step").starts_with("Step 30"); }, "the sample");
        QVERIFY(driver.find<QTreeView>("run_layers")->currentIndex().siblingAtColumn(0).data() == "blocks.2");
        QCOMPARE(driver.find<BarChart>("time_split")->rows().at(1).values.size(), 4U);
    }

    void launchesStopsResumesAndOpensTheCheckpoint() {
        if (!fs::exists(programPath("shardscope-worker")))
            QSKIP("built without the worker");
        const fs::path run = m_home / "my run";
        const RunGuard guard(run);
        {
            Driver driver;
            driver.window.showView("new_run");
            driver.settle();
            for (const auto& [field, text] :
                 std::initializer_list<std::pair<QString, QString>>{{"model.n_layer", "1"},
                                                                    {"model.n_embd", "16"},
                                                                    {"data.sequence_length", "16"},
                                                                    {"steps", "1000000"},
                                                                    {"save_interval", ""},
                                                                    {"train_batch_size", "6"},
                                                                    {"out", qt(run.string())}})
                driver.type(field, text);
            driver.click("start_run");
            QVERIFY2(reachesState(driver, "Training"), driver.textIn({}).c_str());
            const StepChart& loss = *driver.find<StepChart>("loss");
            const double first = lastStepOf(loss);
            QVERIFY(waitFor([&] { return lastStepOf(loss) > first + 5; }));
        }
        // The window has closed, and the run goes on.
        const Index closedAt = statusOfRun(run)["step"].integer();
        QVERIFY(waitFor([&] { return statusOfRun(run)["step"].integer() > closedAt; }));

        Driver driver(run);
        StepChart& loss = *driver.find<StepChart>("loss");
        QVERIFY(loss.lines().at(0).curve.steps.front() < 0.1 * lastStepOf(loss) + 1);
        QCOMPARE(driver.find<BarChart>("time_split")->rows().size(), 2U);
        driver.click("stop");
        QVERIFY2(reachesState(driver, "Stopped"), driver.textIn({}).c_str());
        const Index stoppedAt = statusOfRun(run)["step"].integer();

        driver.find<QSpinBox>("resume_ranks")->stepUp();
        driver.click("resume");
        QVERIFY2(reachesState(driver, "Training"), driver.textIn({}).c_str());
        QVERIFY(waitFor([&] { return lastStepOf(loss) > static_cast<double>(stoppedAt + 5); }));
        driver.click("stop");
        QVERIFY2(reachesState(driver, "Stopped"), driver.textIn({}).c_str());
        QCOMPARE(driver.find<BarChart>("memory")->rows().size(), 4U);

        const Index last = statusOfRun(run)["step"].integer();
        loss.plot().replot();
        driver.clickAt(&loss.plot(), loss.plot().positionOf({StepMark::Checkpoint, last}) + QPointF(1, 0));
        driver.waitFor([&] { return driver.selection().hasCheckpoint(); }, "the checkpoint");
        QCOMPARE(driver.window.currentPage()->objectName(), "shards");
        QCOMPARE(driver.selection().summary().step, last);
        QCOMPARE(driver.selection().summary().topology.dp, 3);
    }

    void theFormChecksAsOneTypes() {
        const Scratch scratch;
        scratch.copy(examplePath("corpus.txt"), "corpus.txt");
        const fs::path file = scratch.copy(examplePath("zero2.json"), "mine.json");
        Driver driver(file);
        QCOMPARE(driver.window.currentPage()->objectName(), "new_run");
        QCOMPARE(driver.find<QLineEdit>("model.n_embd")->text(), "96");
        QCOMPARE(driver.textIn("predicted_parameters"), "255 k");
        QCOMPARE(driver.find<BarChart>("predicted_stages")->rows().size(), 4U);

        driver.type("optimizer.params.lr", "1e-4");
        QCOMPARE(driver.find<QLineEdit>("optimizer.params.lr")->text(), "1e-4");
        VERIFY_CONTAINS(configText(driver), "\"lr\": 0.0001");
        VERIFY_CONTAINS(configText(driver), "// GPT-2 with AdamW");
        driver.type("train_batch_size", "7");
        VERIFY_CONTAINS(driver.textIn({}), "Choose a batch that 2 divides");
        QVERIFY(!driver.find<QPushButton>("start_run")->isEnabled());
        driver.type("train_batch_size", "8");
        driver.choose("optimizer.type", "1-bit Adam");
        VERIFY_CONTAINS(driver.textIn({}), "Use stage 0, or stage 1 with OneBitAdam");
        driver.choose("zero_optimization.stage", "1: optimizer");
        driver.choose("model.model_type", "Llama");
        VERIFY_CONTAINS(configText(driver), "\"hidden_size\": 96");
        // The freeze comes after the warm-up.
        QCOMPARE(driver.find<QLineEdit>("optimizer.params.freeze_step")->text(), "100");
        QCOMPARE(driver.find<BarChart>("predicted_stages")->rows().size(), 2U);
        driver.click("show_partitions");
        QCOMPARE(driver.window.currentPage()->objectName(), "partitions");
        QCOMPARE(driver.selection().summary().topology.zeroStage, 1);
        QCOMPARE(driver.selection().catalog().names.back(), "model.norm.weight");
        driver.click("tab_new_run");
        driver.choose("place", "A Slurm job");
        VERIFY_CONTAINS(driver.find<QPlainTextEdit>("slurm_script")->toPlainText().toStdString(),
                        "--ntasks-per-node=2");

        driver.find<QPlainTextEdit>("config_text")->appendPlainText("}");
        driver.settle();
        VERIFY_CONTAINS(driver.textIn({}), "not valid JSON");
        QVERIFY(!driver.find<QLineEdit>("steps")->isEnabled());
        QCOMPARE(readFile(file), readFile(examplePath("zero2.json")));
    }

    void aSpikeIsDrawnAtEveryZoom() {
        const Scratch scratch;
        ScriptedRun script(scratch / "long");
        script.beginAttempt(tinyConfig({"steps=100000"}), 1);
        script.recordSteps(1, 100'000, [](Index step) { return step == 61'803 ? 9 : 2; });
        script.record(0, {MemoryEvent{.step = 1, .device = 1 << 30}, ExpertEvent{1, {{30, 10}}}});
        script.end(RunState::Finished, 100'000);
        Driver driver(scratch / "long");
        StepPlot& plot = driver.find<StepChart>("loss")->plot();
        const auto spikeIsDrawn = [&] {
            const QImage picture = plot.toPixmap().toImage();
            const QPoint at = QPointF(plot.xAxis->coordToPixel(61'803), plot.yAxis->coordToPixel(8.6)).toPoint();
            for (int x = at.x() - 4; x <= at.x() + 4; ++x)
                if (const QColor colour = picture.pixelColor(x, at.y()); colour.blue() > colour.red() + 25)
                    return true;
            return false;
        };
        QVERIFY(spikeIsDrawn());
        while (plot.xAxis->range().size() > 300) {
            Driver::turnWheel(&plot, {plot.xAxis->coordToPixel(61'803), 50}, 10);
            QTest::qWait(60);
            driver.settle();
            QVERIFY(spikeIsDrawn());
        }
        QVERIFY(driver.find<StepChart>("loss")->lines().at(0).curve.low.empty());
        QCOMPARE(driver.find<StepChart>("lr")->plot().xAxis->range(), plot.xAxis->range());
        driver.click("follow");
        QVERIFY(plot.xAxis->range().size() >= 100'000);
        QCOMPARE(driver.find<StepChart>("device_memory/0")->lines().size(), 1U);
        QCOMPARE(driver.find<BarChart>("experts")->rows().at(0).note, "1.50× mean");
    }

    void overlaysRunsWithTheirDifferences() {
        const Scratch scratch;
        for (const char* name : {"0.01", "0.02"}) {
            ScriptedRun script(scratch / name);
            script.beginAttempt(tinyConfig({fmt::format("optimizer.params.lr={}", name)}), 2);
            script.recordSteps(1, 20, [](Index step) { return step; });
            script.record(1, {EndEvent{20, RunState::Failed, "<b>out of memory</b>"}});
        }
        Driver driver(scratch / "0.01");
        VERIFY_CONTAINS(driver.rowsOf("run_log"), "<b>out of memory</b>");
        driver.selection().setComparedRuns({scratch / "0.02"});
        driver.settle();
        QCOMPARE(driver.find<StepChart>("loss")->lines().size(), 2U);
        QCOMPARE(driver.rowsOf("run_settings"), "optimizer.params.lr|0.01|0.02\n");
        driver.clickButton("0.02  ×");
        QCOMPARE(driver.find<StepChart>("loss")->lines().size(), 1U);
    }

    void showsTheCompressionOfARunAndOfACheckpoint() {
        Driver driver(dataPath("runs/v1"), "compression");
        const Table map = driver.window.currentPage()->table();
        QCOMPARE(map.at(1).at(0), "transformer.wte.weight");
        QVERIFY(map[1].at(1).toDouble() > 0);
        QVERIFY(lastStepOf(*driver.find<StepChart>("cosine")) > 0);
        QCOMPARE(driver.find<StepChart>("errors")->lines().size(), 4U);
        VERIFY_CONTAINS(driver.rowsOf("masked"), "transformer.wpe.weight");
        VERIFY_CONTAINS(driver.textIn("freeze_advice"), "freeze_step");
        const QImage picture = driver.pictureOf("error_map");
        QVERIFY(picture.pixelColor(picture.width() * 9 / 10, picture.height() / 2).saturation() > 80);

        driver.window.workspace().open(checkpointCase("onebit-adam-fp16-dp2"), "compression");
        driver.settle();
        QCOMPARE(driver.window.currentPage()->table().at(0).at(1), "rank 0");
        QCOMPARE(driver.find<BarChart>("rank_errors")->rows().size(), 1U);
    }
};

TEST_CLASS_WITH(TestConsole, runTests<TestConsole, QApplication>)
#include "test_console.moc"
