#include "engine/messages/checkpoint.h"
#include "engine/support/json_edit.h"
#include "engine/support/text.h"
#include "views/common/place_fields.h"
#include "views/common/theme.h"
#include "views/console/bar_chart.h"
#include "views/console/config_form.h"
#include "views/console/console.h"
#include "views/console/run_panels.h"
#include "views/inspector/parts.h"

#include <QComboBox>
#include <QFileInfo>
#include <QFormLayout>
#include <QPlainTextEdit>
#include <QScrollBar>
#include <QSpinBox>

namespace shardscope {
namespace {

/// Where the run goes and what it runs on: all of a RunSpec but its config.
class LaunchForm : public QWidget {
public:
    LaunchForm(Workspace& workspace, const std::function<void()>& onChange)
        : m_out(new PathField(workspace, "out", tr("Run Folder"), PathChoice::NewName)),
          m_resume(new PathField(workspace, "resume_from", tr("Checkpoint to Start From"), PathChoice::Folder)),
          m_copyTo(new PathField(workspace, "copy_to", tr("Place for Copies"), PathChoice::Folder)),
          m_device(makeChoice("device", {tr("GPUs if there are any"), tr("CPUs"), tr("GPUs (CUDA)")},
                              [onChange](int) { onChange(); })),
          m_place(workspace,
                  [this, onChange] {
                      showPlace();
                      onChange();
                  }),
          m_layout(new QFormLayout(this)) {
        m_ranks->setRange(1, maxRanks);
        m_ranks->setValue(2);
        m_gpus->setRange(0, 64);
        m_gpus->setPrefix(tr("GPUs on each: "));
        m_resume->edit()->setPlaceholderText(tr("step 0, or a checkpoint"));
        m_copyTo->edit()->setPlaceholderText(tr("s3://bucket/prefix, for each checkpoint"));
        m_place.labelInside();
        m_layout->setContentsMargins({});
        m_layout->setHorizontalSpacing(14);
        m_layout->setVerticalSpacing(5);
        m_layout->addRow(tr("Run folder"), m_out);
        m_layout->addRow(tr("Start from"), m_resume);
        m_layout->addRow(tr("Copy to"), m_copyTo);
        m_layout->addRow(tr("Ranks"), row({{m_ranks, 2}, {m_device, 4}, {m_place.choice, 3}}, 6));
        m_layout->addRow(tr("Host file"), m_place.hostfile);
        m_layout->addRow(tr("Size"), m_slurmSize);
        m_layout->addRow(tr("Queue"), m_slurmQueue);
        showPlace();
        for (const QLineEdit* edit : {m_out->edit(), m_resume->edit(), m_copyTo->edit()})
            connect(edit, &QLineEdit::textChanged, this, onChange);
        for (const QSpinBox* box : {m_ranks, m_gpus})
            connect(box, &QSpinBox::valueChanged, this, onChange);
    }

    RunSpec spec() const {
        RunSpec spec{.out = m_out->path(),
                     .ranks = m_ranks->value(),
                     .device = static_cast<DeviceChoice>(m_device->currentIndex())};
        if (!m_resume->path().empty())
            spec.resume = m_resume->path();
        spec.copyTo = m_copyTo->path();
        spec.hostfile = m_place.chosenHostfile();
        spec.slurm = m_place.chosenSlurm(m_gpus->value());
        return spec;
    }

    /// Says what must be filled in before a launch, if anything.
    QString missing() const {
        if (m_out->path().empty())
            return tr("Choose a folder for the run.");
        return m_place.missing();
    }

    void setOut(const std::string& folder) { m_out->edit()->setText(verbatim(folder)); }

private:
    void showPlace() {
        m_layout->setRowVisible(m_place.hostfile, m_place.onHosts());
        m_layout->setRowVisible(m_slurmSize, m_place.onSlurm());
        m_layout->setRowVisible(m_slurmQueue, m_place.onSlurm());
    }

    PathField* m_out;
    PathField* m_resume;
    PathField* m_copyTo;
    QComboBox* m_device;
    PlaceFields m_place;
    QFormLayout* m_layout;
    QSpinBox* m_ranks = named("ranks", new QSpinBox);
    QSpinBox* m_gpus = new QSpinBox;
    QLayout* m_slurmSize = row({m_place.nodes, m_gpus}, 6);
    QLayout* m_slurmQueue = row({m_place.partition, m_place.time, m_place.account}, 6);
};

class NewRunPage : public Page {
public:
    explicit NewRunPage(Workspace& workspace) : Page(workspace, "new_run", tr("New Run")) {
        m_start->setEnabled(false);
        m_presetChoice->setPlaceholderText(tr("Presets"));
        m_editor->setFont(fixedFont());
        m_script->setFont(fixedFont());
        m_script->setReadOnly(true);
        m_script->setLineWrapMode(QPlainTextEdit::NoWrap);

        auto* settings = new Card(tr("Settings"), {{makeScrolling(column({m_form, Stretch()})), 1}});
        settings->addControls({m_presetChoice});
        settings->setFixedWidth(430);
        m_fileCard->addControls({makeButton(
                                     tr("Open…"), [this] { chooseAndOpen(); }, "link"),
                                 makeButton(tr("Save As…"), [this] { chooseAndSave(); }, "link")});
        m_scriptCard->hide();
        m_predictionCard->addControls({m_partitions});
        QWidget* side = makePanel(column({new Card(tr("Launch"), {m_launch, row({{m_verdict, 1}, m_start})}),
                                          m_predictionCard,
                                          {new Card(tr("Checks"), {{m_findings, 100}, Stretch()}), 1}}));
        side->setFixedWidth(520);
        setLayout(column({makeKindOfRun(workspace, false),
                          {row({settings, {column({{m_fileCard, 2}, {m_scriptCard, 1}}), 1}, side}), 1}}));

        connect(m_editor, &QPlainTextEdit::textChanged, this, [this] { readText(); });
        connect(&workspace, &Workspace::configRequested, this, [this](const QString& path) { open(path); });
        // The presets' text and the run's folder are paths on the host that serves the window.
        connect(&workspace, &Workspace::connecting, this, [this] {
            m_presets.clear();
            m_presetChoice->clear();
            m_editor->clear();
            m_launch->setOut({});
        });
    }

    bool available() const override { return selection().checkpoint().plannedRun.has_value(); }
    bool loaded() const override { return m_checked && backend().idle(); }

protected:
    void refresh(Selection::Changes) override {}

    void showEvent(QShowEvent*) override {
        if (!m_presets.empty() && !m_launched)
            return checkSoon();
        m_loadingPresets = backend().send(RunPresetsRequest{m_launch->spec().out}, [this](RunPresetsReply reply) {
            m_launched = false;
            m_launch->setOut(reply.out);
            if (!m_presets.empty())
                return;
            m_presets = std::move(reply.presets);
            for (const ConfigText& preset : m_presets)
                m_presetChoice->addItem(qt(preset.name));
            if (m_editor->document()->isEmpty() && !m_file.active())
                usePreset(0);
        });
    }

private:
    std::string text() const { return m_editor->toPlainText().toStdString(); }

    /// Replaces the text in one step that can be undone.
    void setText(const std::string& text) {
        const int scrolled = m_editor->verticalScrollBar()->value();
        QTextCursor cursor(m_editor->document());
        cursor.select(QTextCursor::Document);
        cursor.insertText(verbatim(text));
        m_editor->verticalScrollBar()->setValue(scrolled);
    }

    void usePreset(int preset) {
        m_presetChoice->setCurrentIndex(preset);
        m_path.clear();
        m_fileCard->setNote({});
        setText(m_presets.at(static_cast<std::size_t>(preset)).text);
    }

    void apply(const ConfigForm::Edits& edits) {
        std::string changed = text();
        for (const auto& [key, value] : edits)
            changed = withConfigValue(std::move(changed), key, value);
        setText(changed);
    }

    /// The form can only change text that it can read.
    void readText() {
        Json config;
        try {
            withConfigValue(text(), "steps", 1);
            config = parseJson(text(), "config");
            m_form->setConfig(config);
        } catch (const Error&) {
            config = {};
        }
        m_form->setEnabled(config.isObject());
        checkSoon();
    }

    RunSpec spec() const {
        RunSpec spec = m_launch->spec();
        spec.text = text();
        spec.folder = folder();
        return spec;
    }

    std::string folder() const { return m_path.isEmpty() ? "" : QFileInfo(m_path).path().toStdString(); }

    void checkSoon() {
        m_checked = false;
        m_checking = {};
        m_start->setEnabled(false);
        m_settle.start();
    }

    void check() {
        if (!m_launched)
            m_checking = backend().send(PlanRunRequest{spec()}, [this](const RunPlan& plan) { showPlan(plan); });
    }

    void showPlan(const RunPlan& plan) {
        m_checked = true;
        m_form->setFindings(plan.findings);
        m_findings->setFindings(plan.findings, tr("Nothing is wrong, and no key is ignored."));
        const QString missing = m_launch->missing();
        const bool ready = plan.ready && missing.isEmpty();
        const auto errors = std::ranges::count(plan.findings, Severity::Error, &Finding::severity);
        m_verdict->setText(
            ready
                ? tr("%1, on %2").arg(qt(plan.description), plan.device == DeviceChoice::Cuda ? tr("GPUs") : tr("CPUs"))
            : errors > 0 ? tr("%1 to mend first; see Checks.").arg(countedText(errors, "error"))
                         : missing);
        setLook(m_verdict, ready ? "muted" : "bad");
        m_start->setEnabled(ready && !m_starting.active());
        m_start->setText(plan.script.empty() ? tr("Start Run") : tr("Submit Slurm Job"));
        m_scriptCard->setVisible(!plan.script.empty());
        m_script->setPlainText(verbatim(plan.script));
        showPrediction(plan);
    }

    void showPrediction(const RunPlan& plan) {
        const std::optional<Prediction>& chosen = plan.prediction;
        m_planned = {.path = m_path.isEmpty() ? plan.out : m_path.toStdString(),
                     .plannedRun = PlannedRun{plan.config, plan.ranks}};
        m_partitions->setEnabled(chosen.has_value());
        m_parameters->setValue(chosen ? shortCountText(chosen->parameters) : QString());
        m_memory->setValue(chosen ? bytesText(chosen->memory.peak) : QString());
        m_traffic->setValue(chosen ? bytesText(chosen->compressedBytesPerStep.value_or(chosen->bytesPerStep))
                                   : QString());
        m_traffic->setCaption(chosen && chosen->compressedBytesPerStep ? tr("Sent, compressed") : tr("Sent in a step"));
        m_checkpoint->setValue(chosen ? bytesText(chosen->checkpointBytes) : QString());
        std::vector<BarChart::Row> rows;
        for (const Prediction& stage : plan.stages) {
            const bool isChosen = stage.zeroStage == chosen->zeroStage;
            rows.push_back({QString("ZeRO-%1").arg(stage.zeroStage), memoryValues(stage.memory),
                            tr("%1, sends %2")
                                .arg(bytesText(stage.memory.peak),
                                     bytesText(stage.compressedBytesPerStep.value_or(stage.bytesPerStep))),
                            !isChosen, isChosen});
        }
        m_stages->setRows(memoryParts(), std::move(rows),
                          plan.description.empty() ? tr("Once the config has no errors")
                                                   : tr("Only a built-in model's memory is predicted"));
    }

    void showPartitions() {
        selection().setRun({});
        workspace().openCheckpoint(m_planned, "partitions");
    }

    void start() {
        m_start->setEnabled(false);
        m_starting = backend().send(
            StartRunRequest{spec()},
            [this](const RunStatus& status) {
                m_launched = true;
                workspace().openRun(status.path);
            },
            [this](const QString& message) {
                emit workspace().failed(message);
                checkSoon();
            });
    }

    void chooseAndOpen() {
        if (const QString path = choosePath(workspace(), this, tr("Open Config"), PathChoice::File, m_path);
            !path.isEmpty())
            open(path);
    }

    void chooseAndSave() {
        const QString start = m_path.isEmpty() ? "config.json" : m_path;
        if (const QString path = choosePath(workspace(), this, tr("Save Config"), PathChoice::NewName, start);
            !path.isEmpty())
            open(path, text());
    }

    /// If `written` is given, it is saved there first.
    void open(const QString& path, std::optional<std::string> written = {}) {
        m_file = backend().send(ConfigFileRequest{path.toStdString(), std::move(written), folder()},
                                [this](const ConfigText& file) {
                                    m_path = verbatim(file.name);
                                    m_fileCard->setNote(printable(m_path));
                                    m_presetChoice->setCurrentIndex(-1);
                                    setText(file.text);
                                    checkSoon();
                                });
    }

    Delay m_settle{120, [this] { check(); }};
    Pending m_loadingPresets;
    Pending m_checking;
    Pending m_starting;
    Pending m_file;
    std::vector<ConfigText> m_presets;
    /// This is the path of the config that was opened or saved.
    QString m_path;
    CheckpointRef m_planned;
    bool m_checked = false;
    /// After a launch the folder is taken, so the next run needs another.
    bool m_launched = false;

    ConfigForm* m_form = new ConfigForm(workspace(), [this](const ConfigForm::Edits& edits) { apply(edits); });
    LaunchForm* m_launch = new LaunchForm(workspace(), [this] { checkSoon(); });
    FindingList* m_findings = new FindingList(workspace(), 2000);
    QComboBox* m_presetChoice = makeChoice("preset", {}, [this](int chosen) { usePreset(chosen); });
    QPushButton* m_start = named("start_run", makeButton(tr("Start Run"), [this] { start(); }, "primary"));
    QLabel* m_verdict = named("plan_verdict", makeParagraph({}, "muted"));
    QPlainTextEdit* m_editor = named("config_text", new QPlainTextEdit);
    QPlainTextEdit* m_script = named("slurm_script", new QPlainTextEdit);
    QPushButton* m_partitions =
        named("show_partitions", makeButton(tr("Show Partitions"), [this] { showPartitions(); }, "link"));
    Card* m_fileCard = new Card(tr("Config file"), {{m_editor, 1}});
    Card* m_scriptCard = new Card(tr("Batch script"), {{m_script, 1}});
    Figure* m_parameters = new Figure("predicted_parameters", tr("Parameters in all"));
    Figure* m_memory = new Figure("predicted_memory", tr("Peak memory"));
    Figure* m_traffic = new Figure("predicted_traffic", {});
    Figure* m_checkpoint = new Figure("predicted_checkpoint", tr("One checkpoint"));
    BarChart* m_stages = new BarChart("predicted_stages", bytesLabel);
    Card* m_predictionCard =
        new Card(tr("Predicted for each rank"), {row({m_parameters, m_memory, m_traffic, m_checkpoint}, 18), m_stages});
};

} // namespace

Page* makeNewRunPage(Workspace& workspace) {
    return new NewRunPage(workspace);
}

} // namespace shardscope
