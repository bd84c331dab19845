#include "views/common/paths.h"
#include "views/common/theme.h"
#include "views/console/console.h"
#include "views/console/run_panels.h"
#include "views/console/scalar_charts.h"
#include "views/console/verdict_banner.h"
#include "views/inspector/parts.h"

#include <QSplitter>

#include <list>

namespace shardscope {
namespace {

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
        m_load->setFixedWidth(330);
        QLabel* hint = new ElidedLabel("caption");
        hint->setText(
            tr("Drag to pan, scroll to zoom. Click a step to see what changed there, or a ◆ to open that checkpoint."));
        hint->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Preferred);
        hint->setAlignment(Qt::AlignRight | Qt::AlignVCenter);
        QWidget* upper = makePanel(
            column({m_charts->controls(), {row({{m_charts, 1}, m_load}), 1}, row({m_chips, compare, {hint, 1}})}, 4));
        QWidget* lower = makePanel(column({m_details}, 0, 6), "card");
        m_splitter = static_cast<QSplitter*>(makeSplitter(Qt::Vertical, {{upper, 10}, {lower, 2}}));
        setLayout(column({m_problem, m_header, m_verdict, {m_splitter, 1}}, 4));
        connect(m_details, &QTabWidget::tabBarClicked, this, [this](int tab) { makeRoomFor(tab); });

        connect(&m_poll, &QTimer::timeout, this, [this] { poll(); });
        m_poll.start(400);
        connect(&m_axis, &StepAxis::moved, this, [this] { m_settle.start(); });
        connect(&m_axis, &StepAxis::checkpointClicked, this, [this](const std::string& path) { openCheckpoint(path); });
        connect(&m_axis, &StepAxis::clicked, this, [this](double place, double reach) {
            const Index step = m_charts->stepAt(place);
            findCause({step, m_charts->stepAt(place + reach) - step});
        });
    }

    ~RunPage() override {
        // The children refer to the axis and the report, so they must be destroyed first.
        qDeleteAll(findChildren<QWidget*>(Qt::FindDirectChildrenOnly));
    }

    bool available() const override { return !selection().run().empty(); }

    bool loaded() const override {
        return !available() ||
               (m_run.answered && !m_settle.isActive() && std::ranges::all_of(m_compared, &WatchedRun::answered));
    }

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

protected:
    void refresh(Selection::Changes changes) override {
        if (!(changes & (Selection::Run | Selection::ComparedRuns)))
            return;
        if (m_run.path != selection().run()) {
            m_run = {selection().run()};
            m_axis.follow();
        }
        const std::vector<std::string>& compared = selection().comparedRuns();
        m_compared.remove_if([&](const WatchedRun& run) { return std::ranges::count(compared, run.path) == 0; });
        for (const std::string& path : compared)
            if (std::ranges::count(shownRuns(), path, &WatchedRun::path) == 0)
                m_compared.emplace_back(path);
        showChips();
        showReports();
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
            m_charts->requestFor(run.path, run.report),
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
        const QString path = choosePath(workspace(), this, tr("Compare With Run"), PathChoice::Folder, beside);
        std::vector<std::string> compared = selection().comparedRuns();
        if (path.isEmpty())
            return;
        if (compared.size() == mostComparedRuns)
            compared.erase(compared.begin());
        compared.push_back(path.toStdString());
        selection().setComparedRuns(std::move(compared));
    }

    void stopComparing(const std::string& path) {
        std::vector<std::string> compared = selection().comparedRuns();
        std::erase(compared, path);
        selection().setComparedRuns(std::move(compared));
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
        showVerdict();
        m_load->setHidden(report.status.foreign || (report.status.script && !report.status.watched));
        m_load->refresh();
        std::vector<const RunReport*> compared;
        for (const WatchedRun& run : m_compared)
            if (run.answered)
                compared.push_back(&run.report);
        m_details->refresh(compared);
        compared.insert(compared.begin(), &report);
        m_charts->setRuns(std::move(compared));
    }

    void showVerdict() {
        const RunReport& report = m_run.report;
        const Verdict& verdict = report.verdict;
        if (verdict.sentence.empty())
            return m_verdict->hide();
        const auto stall = std::ranges::find(report.status.alerts, stallCode, &Alert::code);
        if (stall != report.status.alerts.end())
            m_verdict->showVerdict(verdict, report.status, tr("Show Stack"), [this, alert = *stall] {
                m_details->showAlert(alert);
                makeRoomFor(m_details->currentIndex());
            });
        else if (verdict.step)
            m_verdict->showVerdict(verdict, report.status, tr("Find the Cause"),
                                   [this, step = *verdict.step] { findCause({step, 0}); });
        else if (report.status.state == RunState::Failed && !report.status.foreign)
            m_verdict->showVerdict(verdict, report.status, tr("Show Output"), [this] {
                m_details->showOutput();
                makeRoomFor(m_details->currentIndex());
            });
        else
            m_verdict->showVerdict(verdict, report.status,
                                   verdict.soundness == Soundness::Unchecked && report.checkpoints.empty()
                                       ? QString()
                                       : tr("Check the Layers"),
                                   [this] { emit workspace().viewRequested("health"); });
    }

    void findCause(Selection::PickedStep step) {
        selection().setStep(step);
        emit workspace().viewRequested("health");
    }

    void makeRoomFor(int tab) {
        if (const QList<int> sizes = m_splitter->sizes(); m_details->isTall(tab) && sizes[1] < sizes[0])
            m_splitter->setSizes({m_splitter->height() / 2, m_splitter->height() / 2});
    }

    WatchedRun m_run;
    std::list<WatchedRun> m_compared;
    StepAxis m_axis;
    QTimer m_poll;
    Delay m_settle{40, [this] { ask(); }};
    int m_polls = 0;

    Banner* m_problem = named("run_problem", new Banner);
    VerdictBanner* m_verdict = named("verdict_on_run", new VerdictBanner(workspace()));
    QSplitter* m_splitter;
    RunHeader* m_header = new RunHeader(backend(), [this] { ask(); });
    LoadPanel* m_load = new LoadPanel(m_run.report);
    DetailTabs* m_details =
        new DetailTabs(backend(), m_run.report, [this](const std::string& path) { openCheckpoint(path); });
    QBoxLayout* m_chips = row({}, 2);
    ScalarCharts* m_charts = new ScalarCharts(m_axis, [this] { m_settle.start(); });
};

} // namespace

Page* makeRunPage(Workspace& workspace) {
    return new RunPage(workspace);
}

} // namespace shardscope
