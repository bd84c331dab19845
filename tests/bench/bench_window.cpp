// `bench_window PATH VIEW` opens the real window on a checkpoint, works it, and prints what it measured as JSON.
// Each time is given by the clock and as CPU time, which a busy machine does not inflate.

#include "tests/views/driver.h"
#include "views/common/theme.h"
#include "views/inspector/heatmap.h"
#include "views/inspector/shard_map.h"

#include <QApplication>
#include <QElapsedTimer>
#include <QTest>

#include <sys/resource.h>

using namespace shardscope;
using shardscope::testing::Driver;

namespace {

double secondsOn(clockid_t clock) {
    timespec now{};
    ::clock_gettime(clock, &now);
    return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

struct Times {
    double clock = 0;
    double cpu = 0;
    SHARDSCOPE_FIELDS(clock, cpu)

    static Times now() { return {secondsOn(CLOCK_MONOTONIC), secondsOn(CLOCK_THREAD_CPUTIME_ID)}; }
    Times since(const Times& start) const { return {clock - start.clock, cpu - start.cpu}; }
    void reach(const Times& other) { *this = {std::max(clock, other.clock), std::max(cpu, other.cpu)}; }
};

struct Figures {
    /// Times count from the start of the program. The CPU time is that of the window and of `serve`.
    Times firstView;
    Times exactView;
    bool previewLabelled = false;
    Times slowestRepaint;
    /// A stall is the time between two turns of the event loop, once the window is up.
    Times longestStall;
    std::string stalledIn;
    double residentMb = 0;
    /// These are the rows and columns where the exact heatmap shows its largest value and its NaNs.
    std::vector<Index> peak;
    std::vector<Index> nans;
    SHARDSCOPE_FIELDS(firstView, exactView, previewLabelled, slowestRepaint, longestStall, stalledIn, residentMb, peak,
                      nans)
};

Times sinceStart(Driver& driver, const Times& start) {
    clockid_t serve = 0;
    ::clock_getcpuclockid(static_cast<pid_t>(driver.window.workspace().backend().processId()), &serve);
    return {Times::now().clock - start.clock, secondsOn(CLOCK_PROCESS_CPUTIME_ID) + secondsOn(serve)};
}

/// The zoom goes all the way in and out again, at 60 notches a second, while answers arrive.
void zoomThrough(Driver& driver, ZoomView& view, Figures& figures) {
    for (int notch = 0; notch < 90; ++notch) {
        // The pointer is near the left edge, where a row has its tensors rather than its headers.
        const QRectF area = view.plotArea();
        Driver::turnWheel(&view, {area.left() + area.width() / 12, area.center().y()}, notch < 45 ? 1 : -1);
        const Times start = Times::now();
        view.repaint();
        figures.slowestRepaint.reach(Times::now().since(start));
        QTest::qWait(16);
    }
    driver.settle();
}

void lookAtHeatmap(Driver& driver, const Times& start, Figures& figures) {
    auto* map = driver.find<Heatmap>("heatmap");
    driver.waitFor([&] { return map->tile() != nullptr; }, "a tile");
    figures.firstView = sinceStart(driver, start);
    figures.previewLabelled = driver.textIn("status").starts_with("Preview");
    driver.waitFor([&] { return map->showsAllExactly(); }, "the exact picture");
    figures.exactView = sinceStart(driver, start);
    const auto append = [](std::vector<Index>& list, const QRectF& cell) {
        list.insert(list.end(), {qRound64(cell.center().y()), qRound64(cell.center().x())});
    };
    append(figures.peak, map->tile()->peak.value_or(QRectF()));
    for (const QRectF& alarm : map->tile()->alarms)
        append(figures.nans, alarm);
    zoomThrough(driver, *map, figures);
}

Figures measure(const fs::path& path, const QString& view, const Times& start) {
    Figures figures;
    Driver driver;
    std::string doing = "opening";
    QTimer heartbeat;
    QObject::connect(&heartbeat, &QTimer::timeout, [&, last = Times::now()]() mutable {
        const Times gap = Times::now().since(last);
        last = Times::now();
        if (gap.cpu > figures.longestStall.cpu)
            figures.stalledIn = doing;
        figures.longestStall.reach(gap);
    });
    heartbeat.start(1);
    driver.window.workspace().open(path, view);
    driver.waitFor([&] { return driver.window.currentPage()->objectName() == view; }, "the view");
    if (view == "tensor") {
        lookAtHeatmap(driver, start, figures);
    } else {
        auto* map = driver.find<ShardMap>("shard_map");
        driver.waitFor([&] { return !map->finestStrips().strips.empty(); }, "the map");
        map->repaint();
        figures.firstView = figures.exactView = sinceStart(driver, start);
        doing = "zooming";
        zoomThrough(driver, *map, figures);
        doing = "filtering";
        driver.type("filter", "7\n");
        driver.type("filter", "\n");
        for (const char* other : {"partitions", "tensor", "optimizer", "reshape"})
            driver.click("tab_" + QString::fromStdString(doing = other));
    }
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    figures.residentMb = static_cast<double>(usage.ru_maxrss) / 1000;
    return figures;
}

} // namespace

int main(int argc, char** argv) try {
    const Times start = Times::now();
    qputenv("QT_QPA_PLATFORM", "offscreen");
    const QApplication application(argc, argv);
    if (argc != 3)
        refuse("usage: bench_window PATH shards|tensor");
    applyTheme(false);
    fmt::print("{}\n", toText(toJson(measure(argv[1], argv[2], start))));
    return 0;
} catch (const Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return error.exitStatus();
}
