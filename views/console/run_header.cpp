#include "views/common/terms.h"
#include "views/console/run_panels.h"
#include "views/console/verdict_banner.h"
#include "views/inspector/parts.h"

#include <QMessageBox>

namespace shardscope {
namespace {

QString optionalText(std::optional<double> value) {
    return value ? numberText(*value) : QString();
}

} // namespace

QString sentenceOf(std::string_view text) {
    const QString shown = linesText(text);
    return shown.left(1).toUpper() + shown.mid(1);
}

Figure::Figure(const QString& name, const QString& caption)
    : m_caption(makeLabel(caption, "caption")), m_value(named(name, makeLabel("–", "title"))) {
    setLayout(column({m_caption, m_value}, 0));
    setMinimumWidth(64);
    setCaption(caption);
}

void Figure::setCaption(const QString& caption) {
    m_caption->setText(caption);
    m_caption->setToolTip(explanationOf(caption));
    m_value->setToolTip(explanationOf(caption));
}

RunHeader::RunHeader(Backend& backend, std::function<void()> onChanged)
    : m_backend(backend), m_onChanged(std::move(onChanged)) {
    setLook(this, "card");
    m_ranks->setRange(1, maxRanks);
    m_ranks->setPrefix(tr("ranks: "));
    m_ranks->setToolTip(tr("The checkpoint is resharded as it loads"));
    m_progress->setRange(0, 1000);
    m_description->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Preferred);
    setLayout(column({row({{column({row({m_name, row({m_icon, m_state}, 5), Stretch()}, 14), m_description}, 1), 1},
                           m_step,
                           m_loss,
                           m_validation,
                           m_stepTime,
                           m_left,
                           m_sent,
                           row({m_save, m_stop, m_kill, m_ranks, m_resumeButton})},
                          22),
                      m_progress, m_verdict, m_refusal}));
    layout()->setContentsMargins(16, 10, 16, 12);
    setSizePolicy(QSizePolicy::Preferred, QSizePolicy::Maximum);
    setReport({});
}

void RunHeader::setReport(const RunReport& report) {
    if (report.status.path != m_status.path || report.status.attempt != m_status.attempt) {
        m_ranks->setValue(report.status.ranks);
        m_refusal->hide();
    }
    const RunStatus& status = m_status = report.status;
    m_resume = report.resume;
    m_name->setText(leafText(status.path));
    m_name->setToolTip(toolTipText({qt(status.path)}));
    QStringList facts{qt(status.description)};
    if (status.ranks > 0)
        facts << countedText(status.ranks, "rank") + (status.script && !status.watched      ? QString()
                                                      : status.device == DeviceChoice::Cuda ? tr(" on GPUs")
                                                                                            : tr(" on CPUs"));
    if (!status.slurmJob.empty())
        facts << tr("Slurm job %1").arg(qt(status.slurmJob));
    if (status.restarts > 0)
        facts << countedText(status.restarts, "restart");
    facts << qt(status.command);
    facts.removeAll(QString());
    m_description->setText(facts.join("  ·  "));

    const bool running = status.state == RunState::Running;
    m_step->setCaption(status.countsSamples ? tr("Samples") : tr("Step"));
    m_step->setValue(countText(status.step) + (status.steps > 0 ? " / " + countText(status.steps) : QString()));
    m_loss->setValue(optionalText(status.loss));
    m_validation->setValue(optionalText(status.valLoss));
    m_stepTime->setValue(status.secondsPerStep ? durationText(*status.secondsPerStep) : QString());
    m_left->setValue(durationText(status.secondsPerStep.value_or(0) * static_cast<double>(status.steps - status.step)));
    m_sent->setValue(bytesText(status.bytesSent));
    m_stepTime->setVisible(!status.foreign && (!status.script || status.watched));
    m_left->setVisible(running && status.secondsPerStep && status.steps > 0);
    m_sent->setVisible(!status.foreign && !status.script);
    m_progress->setVisible(status.steps > 0);
    m_progress->setValue(status.steps > 0 ? static_cast<int>(1000 * std::min(status.step, status.steps) / status.steps)
                                          : 0);
    showState();
}

void RunHeader::showState() {
    const RunStatus& status = m_status;
    const bool running = status.state == RunState::Running;
    const bool ours = !status.foreign && !status.path.empty();
    const bool stopping = status.activity == "stopping";
    const Tone tone = status.activity == "stalled" ? Tone::Warning
                                                   : std::array{Tone::Note, Tone::Note, Tone::Warning,
                                                                Tone::Bad}[static_cast<std::size_t>(status.state)];
    m_icon->setPixmap(iconOf(tone).pixmap(16));
    m_state->setText(status.path.empty() ? tr("Reading…")
                                         : sentenceOf(running ? status.activity : nameOf(status.state)));
    const bool saves = !status.script || status.watched;
    m_save->setVisible(ours && running && !stopping && saves);
    m_save->setEnabled(status.activity == "training");
    m_stop->setVisible(ours && running && !stopping);
    m_stop->setText(status.activity == "queued" ? tr("Cancel Slurm Job") : saves ? tr("Save and Stop") : tr("Stop"));
    m_kill->setVisible(ours && (stopping || status.activity == "stalled"));
    const bool resumable = ours && !running && status.state != RunState::Finished && canResume(status);
    m_ranks->setVisible(resumable && !status.script);
    m_resumeButton->setToolTip(
        status.script ? toolTipText({tr("Starts this again, with the newest good checkpoint"), qt(status.command)})
                      : QString());
    m_resumeButton->setVisible(resumable);
    m_resumeButton->setEnabled(!m_pending.active());
    // The page's verdict tells of a failure or a stall.
    if (!status.message.empty() && status.activity != "stalled" && (running || status.foreign))
        m_verdict->showMessage(Tone::Note, sentenceOf(status.message.substr(0, status.message.find("; the output"))));
    else
        m_verdict->hide();
}

template <class Request>
void RunHeader::send(const Request& request) {
    m_refusal->hide();
    m_pending = m_backend.send(
        request, [this](const RunStatus&) { m_onChanged(); },
        [this](const QString& message) {
            m_refusal->showMessage(Tone::Bad, sentenceOf(message.toStdString()));
            m_resumeButton->setEnabled(true);
        });
}

void RunHeader::steer(RunRequest action) {
    if (action == RunRequest::Kill &&
        QMessageBox::question(this, tr("Kill the Run"),
                              tr("The steps since its last checkpoint will be discarded. Kill it?")) !=
            QMessageBox::Yes)
        return;
    send(SteerRunRequest{m_status.path, action});
}

void RunHeader::resume() {
    RunSpec spec = m_resume;
    if (!spec.script)
        spec.ranks = m_ranks->value();
    m_resumeButton->setEnabled(false);
    send(StartRunRequest{spec});
}

} // namespace shardscope
