#include "views/common/table.h"
#include "views/common/theme.h"
#include "views/console/run_panels.h"
#include "views/console/verdict_banner.h"
#include "views/health/health.h"
#include "views/health/health_plot.h"
#include "views/inspector/parts.h"

namespace shardscope {
namespace {

/// The layers' names need this much room, and the loss above them must start at the same pixel.
constexpr int labelWidth = 136;

class HealthPage : public Page {
public:
    explicit HealthPage(Workspace& workspace) : Page(workspace, "health", tr("Health")) {
        for (StepPlot* plot : std::initializer_list<StepPlot*>{&m_loss->plot(), m_map})
            plot->axisRect()->setMinimumMargins({labelWidth, 6, 10, 4});
        m_loss->plot().showsCheckpoints = m_loss->plot().labelsMarks = true;
        m_loss->addControls({makeFollowButton(m_axis)});
        auto* mapCard = new Card(tr("Health map"), {{m_map, 1}, m_legend});
        mapCard->layout()->setContentsMargins(m_loss->layout()->contentsMargins() + QMargins(0, 0, 0, 6));
        mapCard->layout()->setSpacing(2);
        mapCard->setNote(tr("Click a step to rank its layers."));
        mapCard->addControls({m_examine});
        m_findings->setLinked(false);
        m_incidentCard->setFixedWidth(500);
        m_suspects->onPicked = [this](int row) { openLayer(m_reply.incident->layers[row].layer); };
        QWidget* plots = makeSplitter(Qt::Vertical, {{m_loss, 3}, {mapCard, 5}});
        setLayout(column({m_verdict, {row({{plots, 1}, m_incidentCard}), 1}}));
        setFocusProxy(m_suspects);

        addAction(tr("Next &Alert"), {"F8"}, this, [this] { goToAlert(true); })->setObjectName("next_alert");
        addAction(tr("&Previous Alert"), {"Shift+F8"}, this, [this] { goToAlert(false); });
        addAction(tr("Go to &Step…"), {"Ctrl+J"}, this, [this] { askForStep(); });
        connect(&m_axis, &StepAxis::moved, this, [this] { m_settle.start(); });
        connect(&m_axis, &StepAxis::clicked, this, [this](double step, double reach) {
            selection().setStep({{std::llround(step), std::llround(reach)}});
        });
        connect(&m_axis, &StepAxis::checkpointClicked, this,
                [this](const std::string& path) { this->workspace().openCheckpoint({.path = path}, "shards"); });
        connect(&m_poll, &QTimer::timeout, this, [this] {
            if (isVisible() && backend().alive() && !m_pending.active() && m_reply.status &&
                m_reply.status->state == RunState::Running)
                ask();
        });
        m_poll.start(1500);
    }

    ~HealthPage() override {
        // The children refer to the axis and the reply, so they must be destroyed first.
        qDeleteAll(findChildren<QWidget*>(Qt::FindDirectChildrenOnly));
    }

    bool available() const override { return !selection().run().empty() || !selection().series().empty(); }
    bool loaded() const override { return !m_pending.active() && !m_examining.active(); }
    Table table() const override { return m_suspects->table(); }

protected:
    void refresh(Selection::Changes changes) override {
        const std::string subject = selection().run().empty() ? selection().series() : selection().run();
        if (std::exchange(m_subject, subject) != subject) {
            m_examining = {};
            m_axis.follow();
            showReply({.verdict = {.sentence = subject.empty() ? "Open a run, or a folder of several checkpoints."
                                                               : "Reading…"}});
        }
        if (changes & (Selection::Run | Selection::Series | Selection::Step))
            ask();
    }

    // The run goes on while this page is out of sight.
    void showEvent(QShowEvent*) override { ask(); }
    void themeChanged() override { showReply(HealthReply(m_reply)); }

private:
    TableView* makeSuspectTable() {
        const auto at = [this](int row) -> const LayerSuspect& { return m_reply.incident->layers[row]; };
        const auto change = [=](int row) {
            const double own = at(row).change;
            return Cell{.text = std::isfinite(own) ? numberText(own, 3) + "×" : tr("NaN, Inf"),
                        .raw = own,
                        .swatch = QColor(colourOfLevel(health_level::of(own)))};
        };
        return new TableView("suspects",
                             {{tr("Layer"), 140, Column::Left, [=](int row) { return Cell{qt(at(row).layer)}; }},
                              {tr("Change"), 88, Column::Right, change, tr("How many times the usual it is")},
                              {tr("Of"), 0, Column::Left, [=](int row) {
                                   return Cell{(at(row).isOrigin ? tr("origin: ") : QString()) + qt(at(row).evidence)};
                               }}});
    }

    HealthRequest request() const {
        HealthRequest request{selection().run(), selection().series(), m_axis.window(m_map->width() / 2)};
        if (const std::optional<Selection::PickedStep>& picked = selection().step()) {
            request.step = picked->step;
            request.reach = picked->reach;
        }
        return request;
    }

    void ask() {
        m_pending = {};
        if (available())
            m_pending = backend().send(
                request(), [this](HealthReply reply) { showReply(std::move(reply)); },
                [this](const QString& message) { m_verdict->showMessage(Tone::Bad, message); });
    }

    void examine() {
        if (m_examining.active()) {
            m_examining = {};
            return ask();
        }
        HealthRequest all = request();
        all.examine = true;
        m_examining = backend().send(all, [this](const HealthReply&) { ask(); });
        m_examine->setText(tr("Stop Examining"));
    }

    void showReply(HealthReply reply) {
        const bool sameIncident = toJson(reply.incident) == toJson(m_reply.incident) && reply.incident;
        if (!sameIncident)
            m_suspects->setRowCount(0);
        m_reply = std::move(reply);
        const bool unchecked = m_reply.unexamined > 0 && !m_examining.active();
        m_verdict->showVerdict(m_reply.verdict, m_reply.status,
                               unchecked && m_reply.verdict.soundness == Soundness::Unchecked ? tr("Examine Them")
                                                                                              : QString(),
                               [this] { examine(); });
        m_examine->setVisible(m_reply.unexamined > 0);
        m_examine->setText(m_examining.active() ? tr("Stop Examining")
                                                : tr("Examine %1").arg(countedText(m_reply.unexamined, "Checkpoint")));
        m_examine->setToolTip(tr("Read every weight and moment of them, as `shardscope doctor` does"));

        m_axis.marks.clear();
        for (const RunCheckpoint& saved : m_reply.checkpoints)
            m_axis.marks.push_back(
                {saved.damage.empty() ? StepMark::Checkpoint : StepMark::Damaged, saved.step, saved.path});
        for (const Alert& alert : m_reply.alerts)
            if (alert.code != stallCode)
                m_axis.marks.push_back({StepMark::Alert, alert.step});
        if (m_reply.incident)
            m_axis.marks.push_back({StepMark::Picked, m_reply.incident->step});
        m_axis.setExtent(0, m_reply.lastStep);
        m_loss->setVisible(m_reply.status.has_value());
        m_loss->setLines({{m_reply.loss}}, tr("No loss is recorded"));
        m_map->showsCheckpoints = !m_reply.status;
        m_map->placeholder =
            !m_reply.map.layers.empty() ? QString()
            : m_reply.unexamined > 0
                ? tr("Examine the checkpoints to see their layers here")
                : tr("Layers appear with the first checkpoint, or once the script calls shardscope.watch");
        m_map->refresh();
        std::vector<Legend::Key> keys;
        for (const double change : {1.0, 4.0, 16.0})
            keys.push_back(
                {change == 1 ? tr("as usual") : QString("%1×").arg(change), colourOfLevel(health_level::of(change))});
        keys.insert(keys.end(),
                    {{tr("NaN or Inf"), theme().nan}, {tr("not checked"), theme().surface, Qt::BDiagPattern}});
        m_legend->setKeys(std::move(keys));
        if (!sameIncident)
            showIncident();
    }

    void showIncident() {
        const std::optional<Incident>& incident = m_reply.incident;
        m_incidentCard->setTitle(incident ? tr("Step %1").arg(countText(incident->step)) : tr("What changed"));
        const bool opens = incident && (incident->after || incident->before);
        m_incidentCard->setNote(!incident || incident->layers.empty() ? QString()
                                : opens                               ? tr("Click a layer to see its elements.")
                                                                      : tr("No checkpoint has the elements."));
        m_suspects->setPlaceholder(!incident         ? tr("Click the loss or the map, or press F8 for the next alert.")
                                   : incident->after ? tr("Examine the checkpoints to rank the layers.")
                                                     : tr("No sample or checkpoint follows this step."));
        m_suspects->setRowCount(incident ? incident->layers.size() : 0);
        m_findings->setFindings(incident ? incident->findings : std::vector<Finding>());
        const bool resumes = incident && incident->before && m_reply.status && canResume(*m_reply.status);
        m_resume->setVisible(resumes);
        if (resumes)
            m_resume->setText(resumeText(*incident->before));
    }

    void openLayer(const std::string& layer) {
        const Incident& incident = *m_reply.incident;
        if (!incident.after && !incident.before)
            return;
        const CheckpointRef checkpoint{.path = (incident.after ? incident.after : incident.before)->path};
        const std::optional<CheckpointRef> baseline = incident.after && incident.before
                                                          ? std::optional(CheckpointRef{.path = incident.before->path})
                                                          : std::nullopt;
        Selection::Lead lead{.checkpoint = checkpoint.path,
                             .step = incident.step,
                             .layer = layer,
                             .before = incident.before,
                             .resumes = m_reply.status && canResume(*m_reply.status)};
        m_opening = backend().send(
            WorstElementRequest{checkpoint, baseline, layer}, [=, this](const WorstElementReply& worst) mutable {
                lead.pattern = worst.pattern;
                selection().setLead(lead);
                // A NaN is what to look at, and otherwise how far the weights have moved.
                selection().setBaseline(worst.isFinite ? baseline.value_or(CheckpointRef()) : CheckpointRef());
                workspace().openElement(checkpoint, worst.tensor, worst.role, worst.element);
            });
    }

    void goToAlert(bool later) {
        const Index now = m_reply.incident ? m_reply.incident->step : later ? -1 : m_reply.lastStep + 1;
        std::optional<Index> found;
        for (const Alert& alert : m_reply.alerts)
            if (later ? alert.step > now && !found : alert.step < now)
                found = alert.step;
        if (found)
            selection().setStep({{*found, 0}});
    }

    void askForStep() {
        bool given = false;
        const int last = static_cast<int>(std::min<Index>(m_reply.lastStep, INT_MAX));
        const int step = QInputDialog::getInt(this, tr("Go to Step"), tr("Step:"), last, 0, last, 1, &given);
        if (given)
            selection().setStep({{step, 0}});
    }

    HealthReply m_reply;
    std::string m_subject;
    StepAxis m_axis;
    QTimer m_poll;
    Delay m_settle{40, [this] { ask(); }};
    Pending m_pending;
    Pending m_examining;
    Pending m_opening;

    VerdictBanner* m_verdict = named("health_verdict", new VerdictBanner(workspace()));
    StepChart* m_loss = new StepChart(m_axis, "health_loss", tr("Loss"));
    HealthPlot* m_map = new HealthPlot(m_axis, m_reply.map);
    Legend* m_legend = new Legend;
    QPushButton* m_examine = named("examine", makeButton({}, [this] { examine(); }, "link"));
    TableView* m_suspects = makeSuspectTable();
    FindingList* m_findings = new FindingList(workspace(), 190);
    QPushButton* m_resume = named(
        "resume_here", makeButton({}, [this] { workspace().resumeRun(m_reply.incident->before->path); }, "primary"));
    Card* m_incidentCard = named("incident", new Card({}, {m_findings, {m_suspects, 1}, row({Stretch(), m_resume})}));
};

} // namespace

Page* makeHealthPage(Workspace& workspace) {
    return new HealthPage(workspace);
}

} // namespace shardscope
