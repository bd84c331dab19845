#include "views/common/paths.h"
#include "views/common/theme.h"
#include "views/console/console.h"
#include "views/console/run_panels.h"
#include "views/console/step_chart.h"
#include "views/inspector/parts.h"

#include <QSplitter>

#include <list>

namespace shardscope {
namespace {

constexpr int gridColumns = 3;
constexpr std::size_t mostComparedRuns = 7;
constexpr std::size_t mostCharts = 60;

struct ChartKind {
    const char* curve;
    const char* title;
    StepChart::Unit unit = StepChart::Plain;
    bool fromZero = true;
    /// Such a chart is shown even before there is data.
    bool always = false;
};

constexpr std::array chartKinds{
    ChartKind{"loss", QT_TR_NOOP("Loss"), StepChart::Plain, false, true},
    ChartKind{"grad_norm", QT_TR_NOOP("Gradient norm")},
    ChartKind{"lr", QT_TR_NOOP("Learning rate"), StepChart::Plain, true, true},
    ChartKind{"tokens_per_second", QT_TR_NOOP("Tokens a second")},
    ChartKind{"samples_per_second", QT_TR_NOOP("Samples a second")},
    ChartKind{"bytes_per_step", QT_TR_NOOP("Sent in a step"), StepChart::Bytes},
    ChartKind{"loss_scale", QT_TR_NOOP("Loss scale")},
    ChartKind{"balancing_loss", QT_TR_NOOP("Balancing loss"), StepChart::Plain, false},
    ChartKind{"device_memory/0", QT_TR_NOOP("Device memory"), StepChart::Bytes},
    ChartKind{"host_memory", QT_TR_NOOP("Host memory of rank 0"), StepChart::Bytes},
};

struct WatchedRun {
    std::string path;
    RunReport report = {};
    bool answered = false;
    Pending pending = {};
};

class RunPage : public Page {
public:
    explicit RunPage(Workspace& workspace) : Page(workspace, "run", tr("Run")) {
        auto* compare = named("compare", makeButton(tr("Compare With…"), [this] { chooseComparison(); }, "link"));
        QLabel* hint = new ElidedLabel("caption");
        hint->setText(tr("Drag to pan, scroll to zoom. Click a ◆ to open that checkpoint."));
        m_grid->setSpacing(8);
        m_grid->setContentsMargins({});
        m_load->setFixedWidth(370);
        QLayout* tools = row({m_chips, compare, Stretch(), hint, makeFollowButton(m_axis)});
        QWidget* upper = makePanel(column({tools, {row({{makeScrolling(m_grid), 1}, m_load}), 1}}, 4));
        QWidget* lower = makePanel(column({m_details}, 0, 6), "card");
        m_splitter = static_cast<QSplitter*>(makeSplitter(Qt::Vertical, {{upper, 10}, {lower, 3}}));
        setLayout(column({m_problem, m_header, m_alert, {m_splitter, 1}}, 4));
        connect(m_details, &QTabWidget::tabBarClicked, this, [this](int tab) { makeRoomFor(tab); });

        connect(&m_poll, &QTimer::timeout, this, [this] { poll(); });
        m_poll.start(400);
        connect(&m_axis, &StepAxis::moved, this, [this] { m_settle.start(); });
        connect(&m_axis, &StepAxis::checkpointClicked, this, [this](const std::string& path) { openCheckpoint(path); });
        connect(&workspace, &Workspace::connecting, this, [this] { m_compared.clear(); });
    }

    ~RunPage() override {
        // The children refer to the axis and the report, so they must be destroyed first.
        qDeleteAll(findChildren<QWidget*>(Qt::FindDirectChildrenOnly));
    }

    bool available() const override { return !selection().run().empty(); }

    bool loaded() const override { return m_run.answered && std::ranges::all_of(m_compared, &WatchedRun::answered); }

    Table table() const override {
        Table table{{"run", "curve", "step", "mean", "low", "high"}};
        const auto exact = [](double value) { return numberText(value, 10); };
        for (const WatchedRun* run : shownRuns())
            for (const Curve& curve : run->report.curves) {
                for (std::size_t at = 0; at < curve.steps.size(); ++at)
                    table << QStringList{qt(run->path),
                                         qt(curve.name),
                                         exact(curve.steps[at]),
                                         exact(curve.mean[at]),
                                         exact((curve.low.empty() ? curve.mean : curve.low)[at]),
                                         exact((curve.low.empty() ? curve.mean : curve.high)[at])};
                for (const Index step : curve.nonFinite)
                    table << QStringList{qt(run->path), qt(curve.name), QString::number(step), "NaN", "NaN", "NaN"};
            }
        return table;
    }

    void compareWith(const QString& path) {
        if (path.isEmpty() || std::ranges::count(shownRuns(), path.toStdString(), &WatchedRun::path) > 0)
            return;
        if (m_compared.size() == mostComparedRuns)
            m_compared.pop_front();
        ask(m_compared.emplace_back(path.toStdString()));
        showChips();
    }

protected:
    void refresh(Selection::Changes changes) override {
        if (!(changes & Selection::Run))
            return;
        if (m_run.path != selection().run()) {
            m_run = {selection().run()};
            m_compared.remove_if([this](const WatchedRun& run) { return run.path == m_run.path; });
            m_axis.follow();
            showChips();
            showReports();
        }
        ask();
    }

    void themeChanged() override { showChips(); }

private:
    std::vector<const WatchedRun*> shownRuns() const {
        std::vector<const WatchedRun*> runs{&m_run};
        for (const WatchedRun& run : m_compared)
            runs.push_back(&run);
        return runs;
    }

    /// A run that has ended is looked at now and then, as it may be resumed from elsewhere.
    void poll() {
        if (!isVisible() || !backend().alive())
            return;
        const bool all = ++m_polls % 8 == 0;
        const auto due = [&](const WatchedRun& run) {
            const RunStatus& status = run.report.status;
            return !run.pending.active() && (all || (status.state == RunState::Running && !status.foreign));
        };
        if (due(m_run))
            ask(m_run);
        for (WatchedRun& run : m_compared)
            if (due(run))
                ask(run);
    }

    void ask() {
        ask(m_run);
        for (WatchedRun& run : m_compared)
            ask(run);
    }

    void ask(WatchedRun& run) {
        if (run.path.empty())
            return;
        run.pending = backend().send(
            RunReportRequest{run.path, m_axis.window(width() / 2)},
            [this, &run](RunReport report) {
                const bool first = !std::exchange(run.answered, true);
                run.report = std::move(report);
                if (&run == &m_run)
                    m_problem->hide();
                showReports();
                if (first)
                    showChips();
            },
            [this, &run](const QString& message) {
                // The window has a banner for a dropped link, and the runs stay for when it is back.
                if (!backend().alive())
                    return;
                if (!run.answered)
                    emit workspace().failed(message);
                if (&run != &m_run)
                    return stopComparing(std::string(run.path));
                if (std::exchange(run.answered, true) && !run.report.status.path.empty())
                    m_problem->showMessage(Tone::Bad, message);
            });
    }

    void chooseComparison() {
        const QString beside = QFileInfo(verbatim(m_run.path)).path();
        compareWith(choosePath(workspace(), this, tr("Compare With Run"), PathChoice::Folder, beside));
    }

    void stopComparing(const std::string& path) {
        m_compared.remove_if([&](const WatchedRun& run) { return run.path == path; });
        showChips();
        showReports();
    }

    void showChips() {
        clearLayout(m_chips);
        for (int colour = 0;
             const WatchedRun* run : m_compared.empty() ? std::vector<const WatchedRun*>() : shownRuns()) {
            const QString name = leafText(run->path).replace('&', "&&");
            QPushButton* chip = makeButton(
                run == &m_run ? name : name + "  ×", [this, path = run->path] { stopComparing(path); }, "link");
            chip->setIcon(swatchOf(theme().series(colour++)));
            chip->setToolTip(toolTipText({qt(run->path), qt(run->report.status.description)}));
            m_chips->addWidget(chip);
        }
    }

    void openCheckpoint(const std::string& path) { workspace().openCheckpoint({.path = path}, "shards"); }

    void showReports() {
        const RunReport& report = m_run.report;
        m_header->setReport(report);
        showAlert();
        m_load->setHidden(report.status.foreign || (report.status.script && !report.status.watched));
        m_load->refresh();
        std::vector<const RunReport*> compared;
        Index last = report.status.step;
        for (const WatchedRun& run : m_compared)
            if (run.answered) {
                compared.push_back(&run.report);
                last = std::max(last, run.report.status.step);
            }
        m_details->refresh(compared);

        m_axis.unit = report.status.countsSamples ? tr("sample") : tr("step");
        m_axis.marks.clear();
        for (const RunCheckpoint& saved : report.checkpoints)
            m_axis.marks.push_back(
                {saved.damage.empty() ? StepMark::Checkpoint : StepMark::Damaged, saved.step, saved.path});
        for (const Alert& alert : report.status.alerts)
            if (alert.code != stallCode)
                m_axis.marks.push_back({StepMark::Alert, alert.step});
        for (const Index step : report.resumes)
            m_axis.marks.push_back({StepMark::Resume, step});
        if (report.freezeStep)
            m_axis.marks.push_back({StepMark::Freeze, *report.freezeStep});
        m_axis.setExtent(0, last);
        arrangeCharts();
        const bool running = report.status.state == RunState::Running;
        const QString placeholder = report.status.script && !report.status.watched
                                        ? tr("Curves come once the script calls shardscope.watch")
                                    : running ? tr("Waiting for the first step")
                                              : tr("Nothing was recorded");
        for (const auto& [curve, chart] : m_charts)
            chart->setLines(linesOf(curve), placeholder);
    }

    /// The first error is what the rest follows from. Without one, the newest warning counts.
    void showAlert() {
        const std::vector<Alert>& alerts = m_run.report.status.alerts;
        if (alerts.empty())
            return m_alert->hide();
        const auto stall = std::ranges::find(alerts, stallCode, &Alert::code);
        const auto error = std::ranges::find(alerts, Severity::Error, &Alert::severity);
        const Alert alert = stall != alerts.end() ? *stall : error != alerts.end() ? *error : alerts.back();
        const QString others =
            alerts.size() > 1 ? tr(" The tab Alerts has %1 more.").arg(alerts.size() - 1) : QString();
        m_alert->showMessage(toneOf(alert.severity), sentenceOf(alert.message) + '.' + others,
                             stall != alerts.end() ? tr("Show Stack")
                             : alert.layer.empty() ? tr("Show Alerts")
                                                   : tr("Show Layer"),
                             [this, alert] {
                                 m_details->showAlert(alert);
                                 makeRoomFor(m_details->currentIndex());
                             });
    }

    void makeRoomFor(int tab) {
        if (const QList<int> sizes = m_splitter->sizes(); m_details->isTall(tab) && sizes[1] < sizes[0])
            m_splitter->setSizes({m_splitter->height() / 2, m_splitter->height() / 2});
    }

    std::vector<ChartLine> linesOf(const std::string& name) const {
        std::vector<ChartLine> lines;
        const bool alone = m_compared.empty();
        for (int colour = 0; const WatchedRun* run : shownRuns()) {
            const auto add = [&](std::string_view curve, ChartLine line) {
                if (const Curve* found = findCurve(run->report.curves, curve)) {
                    line.curve = *found;
                    lines.push_back(std::move(line));
                }
            };
            if (name == "loss") {
                add("loss", {.label = alone ? tr("training") : leafText(run->path), .colour = colour});
                add("val_loss", {.label = alone ? tr("validation") : tr("%1, validation").arg(leafText(run->path)),
                                 .colour = alone ? 1 : colour,
                                 .style = alone ? Qt::SolidLine : Qt::DashLine,
                                 .dots = true});
            } else if (name == "device_memory/0" && alone) {
                for (int rank = 0; rank < std::min(run->report.status.ranks, 8); ++rank)
                    add(fmt::format("device_memory/{}", rank), {.label = tr("rank %1").arg(rank), .colour = rank});
            } else {
                add(name, {.colour = colour});
            }
            ++colour;
        }
        return lines;
    }

    /// Shows the charts that have data: ours first, then the other scalars of another trainer.
    void arrangeCharts() {
        std::vector<std::string> wanted;
        for (const ChartKind& kind : chartKinds)
            if (kind.always || std::ranges::any_of(shownRuns(), [&](const WatchedRun* run) {
                    return findCurve(run->report.curves, kind.curve) != nullptr;
                }))
                wanted.emplace_back(kind.curve);
        // Tokens say more than samples.
        if (std::ranges::count(wanted, "tokens_per_second") > 0)
            std::erase(wanted, "samples_per_second");
        for (const Curve& curve : m_run.report.curves)
            if (curve.name.starts_with("tag/") && wanted.size() < mostCharts)
                wanted.push_back(curve.name);
        if (std::exchange(m_arranged, wanted) == wanted)
            return;
        std::erase_if(m_charts, [&](const auto& entry) {
            m_grid->removeWidget(entry.second);
            const bool unwanted = std::ranges::count(wanted, entry.first) == 0;
            if (unwanted)
                delete entry.second;
            return unwanted;
        });
        for (int line = 0; line < m_grid->rowCount(); ++line)
            m_grid->setRowStretch(line, 0);
        // The loss takes two cells.
        for (int cell = 0; const std::string& name : wanted) {
            StepChart*& chart = m_charts[name];
            if (!chart)
                chart = makeChart(name);
            const int span = cell == 0 ? 2 : 1;
            m_grid->addWidget(chart, cell / gridColumns, cell % gridColumns, 1, span);
            m_grid->setRowStretch(cell / gridColumns, cell < gridColumns ? 3 : 2);
            cell += span;
        }
        for (int place = 0; place < gridColumns; ++place)
            m_grid->setColumnStretch(place, 1);
    }

    StepChart* makeChart(const std::string& name) {
        const auto kind = std::ranges::find_if(chartKinds, [&](const ChartKind& each) { return each.curve == name; });
        auto* chart = kind != chartKinds.end()
                          ? new StepChart(m_axis, qt(name), tr(kind->title), kind->unit, kind->fromZero)
                          : new StepChart(m_axis, qt(name), qt(name.substr(name.find('/') + 1)));
        if (name == "loss") {
            chart->offerLogScale();
            chart->plot().showsCheckpoints = chart->plot().labelsMarks = true;
            chart->plot().setMinimumHeight(170);
        }
        return chart;
    }

    WatchedRun m_run;
    std::list<WatchedRun> m_compared;
    StepAxis m_axis;
    QTimer m_poll;
    Delay m_settle{40, [this] { ask(); }};
    int m_polls = 0;

    Banner* m_problem = named("run_problem", new Banner);
    Banner* m_alert = named("run_alert", new Banner);
    QSplitter* m_splitter;
    RunHeader* m_header = new RunHeader(backend(), [this] { ask(); });
    LoadPanel* m_load = new LoadPanel(m_run.report);
    DetailTabs* m_details =
        new DetailTabs(backend(), m_run.report, [this](const std::string& path) { openCheckpoint(path); });
    QBoxLayout* m_chips = row({}, 2);
    QGridLayout* m_grid = new QGridLayout;
    std::map<std::string, StepChart*> m_charts;
    std::vector<std::string> m_arranged;
};

} // namespace

Page* makeRunPage(Workspace& workspace) {
    return new RunPage(workspace);
}

void compareWithRun(Page& runPage, const QString& path) {
    dynamic_cast<RunPage&>(runPage).compareWith(path);
}

} // namespace shardscope
