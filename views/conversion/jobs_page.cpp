#include "engine/messages/analysis.h"
#include "views/conversion/job_card.h"
#include "views/inspector/inspector.h"

#include <QApplication>
#include <QClipboard>
#include <QProgressBar>

namespace shardscope {
namespace {

QString rateText(double bytesPerSecond) {
    return bytesText(static_cast<Index>(bytesPerSecond)) + "/s";
}

/// Holds a result to what its conversion promised, and no less.
DiffRequest proofOf(const Conversion& conversion) {
    DiffRequest request{.a = conversion.source(),
                        .b = {.path = conversion.destination(), .rules = conversion.source().rules}};
    if (conversion.merge) {
        request.weightsOnly = !conversion.merge->optimizer;
        // The tolerances are half a unit in the last place, of normal and of subnormal numbers.
        if (conversion.merge->dtype == "bf16")
            std::tie(request.relativeTolerance, request.absoluteTolerance) = std::pair(0x1p-8, 0x1p-134);
        if (conversion.merge->dtype == "fp16")
            std::tie(request.relativeTolerance, request.absoluteTolerance) = std::pair(0x1p-11, 0x1p-25);
    }
    return request;
}

std::pair<Tone, QString> verdictOn(const DiffReply& diff, const Conversion& conversion) {
    const QString compared =
        QObject::tr("%1 with %2")
            .arg(countedText(diff.tensorsCompared, "tensor"), countedText(diff.elementsCompared, "value"));
    const auto changed = std::ranges::count_if(
        diff.differences, [](const TensorDifference& one) { return one.beyondTolerance > 0 || !one.mismatch.empty(); });
    const bool subset = conversion.merge && (conversion.merge->trainableOnly || conversion.merge->dropTied);
    if (diff.identical)
        return {Tone::Good, QObject::tr("Proved equal to the source, bit for bit: %1.").arg(compared)};
    if (diff.equal)
        return {Tone::Good, QObject::tr("Proved equal to the source but for rounding: %1.").arg(compared)};
    // A merge keeps the tensors, and not the run's own keys.
    const auto isLeftOut = [&](const SettingDifference& setting) {
        return conversion.merge && setting.b == Json("<absent>");
    };
    if ((subset || diff.onlyInA.empty()) && changed == 0 && diff.onlyInB.empty() &&
        std::ranges::count(diff.findings, Severity::Error, &Finding::severity) == 0 &&
        std::ranges::all_of(diff.settings, isLeftOut)) {
        QStringList left;
        if (!diff.onlyInA.empty())
            left << countedText(std::ssize(diff.onlyInA), "tensor");
        if (!diff.settings.empty())
            left << countedText(std::ssize(diff.settings), "other key");
        return {Tone::Good,
                QObject::tr("What was written matches the source: %1. Left out: %2.").arg(compared, left.join(", "))};
    }
    return {Tone::Bad,
            QObject::tr(
                "Not equal to the source. Tensors that differ: %1. Absent: %2. Added: %3. Settings that differ: %4.")
                .arg(changed)
                .arg(diff.onlyInA.size())
                .arg(diff.onlyInB.size())
                .arg(diff.settings.size())};
}

class JobsPage : public Page {
public:
    explicit JobsPage(Workspace& workspace) : Page(workspace, "jobs", tr("Jobs")) {
        setLayout(column({makeScrolling(column({m_list, m_empty, Stretch{}}))}));
        connect(&workspace.jobs(), &JobList::changed, this, [this] { list(); });
        list();
    }

    bool available() const override {
        return workspace().jobs().runningCount() > 0 ||
               (selection().hasCheckpoint() && !workspace().jobs().jobs().empty());
    }
    bool loaded() const override { return backend().idle() || m_list->count() > 0; }

    Table table() const override {
        Table rows{{"Job", "State", "Bytes", "Seconds", "Command"}};
        for (const JobStatus& job : workspace().jobs().jobs())
            rows << QStringList{qt(job.id), qt(nameOf(job.state)), QString::number(job.done),
                                QString::number(job.seconds), qt(commandLineOf(job.conversion))};
        return rows;
    }

protected:
    void refresh(Selection::Changes) override {}
    void showEvent(QShowEvent*) override { list(); }

private:
    void list() {
        const JobList& jobs = workspace().jobs();
        setWindowTitle(jobs.runningCount() > 0 ? tr("Jobs (%1 running)").arg(jobs.runningCount()) : tr("Jobs"));
        if (!isVisible())
            return;
        std::erase_if(m_cards, [&](const auto& card) {
            if (!jobs.find(card.first))
                delete card.second;
            return !jobs.find(card.first);
        });
        int place = 0;
        for (const JobStatus& job : jobs.jobs()) {
            if (JobCard*& card = m_cards[job.id]; !card)
                m_list->insertWidget(place, card = new JobCard(workspace(), job.id));
            ++place;
        }
        m_empty->setVisible(m_cards.empty());
    }

    QBoxLayout* m_list = column({});
    QLabel* m_empty =
        makeLabel(tr("Merges, reshapes and edits are listed here. They go on when the window closes."), "muted");
    std::map<std::string, JobCard*> m_cards;
};

} // namespace

QPushButton* makeCopyButton(const QString& label, std::function<QString()> text) {
    QPushButton* button =
        makeButton(label, [text = std::move(text)] { QApplication::clipboard()->setText(text()); }, "link");
    button->setObjectName("copy_command");
    QObject::connect(button, &QPushButton::clicked, button, [button, label] {
        button->setMinimumWidth(button->width());
        button->setText(QObject::tr("Copied"));
        QTimer::singleShot(1500, button, [button, label] { button->setText(label); });
    });
    return button;
}

JobCard::JobCard(Workspace& workspace, std::string id)
    : Card({}), m_workspace(workspace), m_id(std::move(id)), m_conversion(workspace.jobs().find(m_id)->conversion),
      m_progress(new QProgressBar) {
    setObjectName("job");
    setTitle(m_conversion.merge                           ? tr("Merge")
             : m_conversion.reshape->format == sameFormat ? tr("Edit")
                                                          : tr("Reshape"));
    setNote(leafText(m_conversion.source().path) + "  →  " + qt(m_conversion.destination()));
    const auto button = [](const char* name, const QString& text, std::function<void()> onClick,
                           const char* look = "") { return named(name, makeButton(text, std::move(onClick), look)); };
    m_cancel = button("cancel", tr("Cancel"), [this] { m_workspace.jobs().cancel(m_id); });
    m_prove = button("prove", tr("Prove Equal"), [this] { prove(); });
    m_open = button("open_result", tr("Open"), [this] { m_workspace.open(m_conversion.destination(), "shards"); });
    m_forget = button("forget", tr("Dismiss"), [this] { m_workspace.jobs().forget(m_id); }, "link");
    m_prove->setToolTip(tr("Read the result back and compare every value with the source"));
    m_forget->setToolTip(tr("Take it off the list; what it wrote stays"));
    addControls({makeCopyButton(tr("Copy Command"), [this] { return verbatim(commandLineOf(m_conversion)); }), m_forget,
                 m_cancel, m_prove, m_open});
    for (QWidget* widget : std::initializer_list<QWidget*>{m_progress, m_rate, m_outcome})
        body()->addWidget(widget);
    connect(&workspace.jobs(), &JobList::changed, this, [this] { follow(); });
    follow();
}

void JobCard::follow() {
    const JobStatus* job = m_workspace.jobs().find(m_id);
    if (!job)
        return hide();
    const double fraction = job->total > 0 ? static_cast<double>(job->done) / static_cast<double>(job->total) : 0;
    m_progress->setRange(0, job->total > 0 || job->state != JobState::Running ? 1000 : 0);
    m_progress->setValue(static_cast<int>(1000 * fraction));
    m_rate->setText(job->done == 0 || job->bytesPerSecond <= 0
                        ? qt(job->phase)
                        : tr("%1: %2 of %3 at %4, about %5 left")
                              .arg(qt(job->phase), bytesText(job->done), bytesText(job->total),
                                   rateText(job->bytesPerSecond),
                                   durationText(static_cast<double>(job->total - job->done) / job->bytesPerSecond)));
    if (std::exchange(m_state, job->state) == job->state)
        return;
    const bool running = job->state == JobState::Running;
    for (QWidget* widget : std::initializer_list<QWidget*>{m_progress, m_rate, m_cancel})
        widget->setVisible(running);
    m_forget->setVisible(!running);
    m_prove->setVisible(job->state == JobState::Finished);
    m_open->setVisible(job->state == JobState::Finished);
    if (job->state == JobState::Finished)
        m_outcome->showMessage(
            Tone::Good, tr("Wrote %1 in %2 (%3).")
                            .arg(bytesText(job->done), durationText(job->seconds), rateText(job->bytesPerSecond)));
    else if (job->state == JobState::Cancelled)
        m_outcome->showMessage(Tone::Note, tr("Cancelled. Nothing was left behind."));
    else if (job->state == JobState::Failed)
        m_outcome->showMessage(Tone::Bad, linesText(job->message));
}

void JobCard::prove() {
    m_outcome->showMessage(Tone::Note, tr("Comparing every value with the source…"), tr("Cancel"), [this] {
        m_proving = {};
        m_state.reset();
        follow();
    });
    m_proving = m_workspace.backend().send(
        proofOf(m_conversion),
        [this](const DiffReply& diff) {
            const auto [tone, text] = verdictOn(diff, m_conversion);
            m_outcome->showMessage(tone, text, tone == Tone::Bad ? tr("Show") : QString(), [this] {
                m_workspace.selection().setBaseline(proofOf(m_conversion).b);
                m_workspace.openCheckpoint(m_conversion.source(), "compare");
            });
        },
        [this](const QString& error) { m_outcome->showMessage(Tone::Bad, error); });
}

Page* makeJobsPage(Workspace& workspace) {
    return new JobsPage(workspace);
}

} // namespace shardscope
