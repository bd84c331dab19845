// bench_runs FOLDER opens 200 long runs, and the health map of 1,000 layers by 10,000 samples, in the real window. It
// prints wall-clock seconds as JSON, and keeps its inputs in the folder.

#include "tests/fixtures/run_fixtures.h"
#include "tests/views/driver.h"
#include "views/common/theme.h"
#include "views/console/step_chart.h"

#include <random>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

constexpr Index steps = 100'000;
constexpr int layers = 1000;

/// The runs share one file of events, of which only the end is read.
void writeRuns(const fs::path& folder) {
    for (int number = 0; number < 200; ++number) {
        ScriptedRun script(folder / fmt::format("run-{}", number));
        script.beginAttempt(tinyConfig({fmt::format("steps={}", steps), fmt::format("seed={}", number)}), 1);
        if (number > 0) {
            fs::create_hard_link(RunFolder(folder / "run-0").eventFile(1, 0), script.run.eventFile(1, 0));
            continue;
        }
        script.recordSteps(1, steps, [](Index step) { return 2 + 9 / std::cbrt(step); });
        script.end(RunState::Finished, steps);
    }
}

void writeSamples(const fs::path& folder) {
    ScriptedRun script(folder);
    script.attempt = {.started = secondsSinceEpoch(), .script = ScriptAttempt()};
    script.run.addAttempt(script.attempt);
    replaceFile(script.run.watchedFile(1), toText(toJson(WatchedScript())));
    LayersEvent sample{.totals = std::vector<Index>(layers, 4096)};
    sample.elements = sample.activeElements = sample.totals;
    for (int layer = 0; layer < layers; ++layer)
        sample.layers.push_back(fmt::format("model.layers.{}", layer));
    script.record(0, {StartEvent{.tensors = sample.layers}});
    script.recordSteps(1, steps, [](Index step) { return 2 + 9 / std::cbrt(step); });
    script.end(RunState::Finished, steps);
    std::mt19937 random(1);
    std::vector<std::string> lines;
    for (int variant = 0; variant < 16; ++variant) {
        for (std::vector<double>* list :
             {&sample.weightSquares, &sample.gradientSquares, &sample.updateSquares, &sample.directionSquares,
              &sample.expAvgMin, &sample.expAvgMax, &sample.expAvgSqMin, &sample.expAvgSqMax}) {
            list->resize(layers);
            std::ranges::generate(*list, [&] { return std::lognormal_distribution(0.0, 0.3)(random); });
        }
        const std::string line = formatEvent({1, 0, sample});
        lines.push_back(line.substr(line.find(",\"layers\":[")));
    }
    const FileHandle file = FileHandle::openToWrite(script.run.rankFile(1, 0, "layers.jsonl"));
    for (Index step = 10; step <= steps; step += 10)
        file.writeAt(file.stamp().size, fmt::format(R"({{"v":1,"attempt":1,"time":0,"type":"layers","step":{}{})", step,
                                                    lines[random() % lines.size()]));
}

template <class Work>
double secondsOf(Work work) {
    QElapsedTimer timer;
    timer.start();
    work();
    return static_cast<double>(timer.nsecsElapsed()) * 1e-9;
}

Json measure(const fs::path& folder) {
    Driver driver;
    const auto open = [&](const char* name, const char* view) {
        return secondsOf([&] {
            driver.window.workspace().open(folder / name, view);
            driver.waitFor([&] { return driver.window.currentPage()->objectName() == view; }, "the view");
            driver.waitFor([&] { return driver.window.currentPage()->loaded(); }, "its answer");
        });
    };
    fs::remove(folder / "samples/layers-index.json");
    const double indexing = secondsOf([&] { runShardscope({"layers", folder / "samples"}); });
    Json figures =
        Json::Object{{"indexing", indexing}, {"list", open("runs", "runs")}, {"first_map", open("samples", "health")}};
    StepPlot& plot = *driver.find<StepPlot>("health_map");
    double slowestFrame = 0;
    double slowestAnswer = 0;
    for (int notch = 0; notch < 24; ++notch) {
        Driver::turnWheel(&plot, plot.axisRect()->center(), notch < 12 ? 3 : -3);
        slowestFrame = std::max(slowestFrame, secondsOf([&] { plot.replot(QCustomPlot::rpImmediateRefresh); }));
        QTest::qWait(45);
        slowestAnswer = std::max(slowestAnswer, secondsOf([&] { driver.settle(); }));
    }
    figures.set("slowest_frame", slowestFrame);
    figures.set("next_map", slowestAnswer);
    return figures;
}

} // namespace

int main(int argc, char** argv) try {
    qputenv("QT_QPA_PLATFORM", "offscreen");
    const QApplication application(argc, argv);
    if (argc != 2)
        refuse("usage: bench_runs FOLDER");
    applyTheme(false);
    if (const fs::path folder = argv[1]; !fs::exists(folder / "complete")) {
        writeRuns(folder / "runs");
        writeSamples(folder / "samples");
        replaceFile(folder / "complete", "");
    }
    fmt::print("{}\n", toText(measure(argv[1])));
    return 0;
} catch (const Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return error.exitStatus();
}
