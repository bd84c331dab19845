// bench_console attaches the real window to a run of a million steps, zooms all the way in and out, and prints CPU
// seconds as JSON. A busy machine does not inflate those.

#include "tests/fixtures/run_fixtures.h"
#include "tests/views/driver.h"
#include "views/common/theme.h"
#include "views/console/step_chart.h"

#include <random>

using namespace shardscope;
using namespace shardscope::testing;

namespace {

constexpr Index steps = 1'000'000;

double secondsOn(clockid_t clock) {
    timespec now{};
    ::clock_gettime(clock, &now);
    return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

Json measure(const fs::path& run) {
    Driver driver(run);
    clockid_t serve = 0;
    ::clock_getcpuclockid(static_cast<pid_t>(driver.window.workspace().backend().processId()), &serve);
    const double attach = secondsOn(serve);
    StepPlot& plot = driver.find<StepChart>("loss")->plot();
    std::vector<double> frames;
    std::vector<double> answers;
    for (int notch = 0; notch < 60; ++notch) {
        const double drawing = secondsOn(CLOCK_THREAD_CPUTIME_ID);
        const double serving = secondsOn(serve);
        Driver::turnWheel(&plot, plot.axisRect()->center(), notch < 30 ? 2 : -2);
        // The first turn runs the queued replots, and the second the paint that they ask for.
        QApplication::processEvents();
        QApplication::processEvents();
        frames.push_back(secondsOn(CLOCK_THREAD_CPUTIME_ID) - drawing);
        QTest::qWait(60);
        driver.settle();
        answers.push_back(secondsOn(serve) - serving);
    }
    std::ranges::sort(frames);
    return Json::Object{{"attach", attach},
                        {"median_frame", frames[frames.size() / 2]},
                        {"slowest_frame", frames.back()},
                        {"slowest_answer", std::ranges::max(answers)}};
}

} // namespace

int main(int argc, char** argv) try {
    qputenv("QT_QPA_PLATFORM", "offscreen");
    const QApplication application(argc, argv);
    applyTheme(false);
    const Scratch scratch;
    ScriptedRun script(scratch / "run");
    script.beginAttempt(tinyConfig({fmt::format("steps={}", steps)}), 1);
    std::mt19937 random(1);
    std::normal_distribution noise(0.0, 0.1);
    for (Index done = 0; done < steps; done += 10'000)
        script.recordSteps(done + 1, done + 10'000,
                           [&](Index step) { return 2 + 9 / std::cbrt(step) + noise(random); });
    script.end(RunState::Finished, steps);
    fmt::print("{}\n", toText(measure(scratch / "run")));
    return 0;
} catch (const Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return error.exitStatus();
}
