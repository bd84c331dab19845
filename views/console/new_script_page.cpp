#include "views/common/place_fields.h"
#include "views/common/theme.h"
#include "views/console/console.h"
#include "views/console/run_panels.h"
#include "views/inspector/parts.h"

#include <QFormLayout>
#include <QListView>
#include <QPlainTextEdit>

namespace shardscope {
namespace {

constexpr const char* watchExample = R"(import shardscope

# PyTorch, DDP or FSDP
watcher = shardscope.watch(model, optimizer)
watcher.log(loss=loss)

# DeepSpeed, the Trainer or Lightning
shardscope.watch(engine_or_trainer)

# Load this, if it is set
os.environ.get("SHARDSCOPE_RESUME"))";

QSpinBox* makeCount(const QString& name, int most, const QString& none) {
    auto* box = named(name, new QSpinBox);
    box->setRange(0, most);
    box->setSpecialValueText(none);
    return box;
}

class NewScriptPage : public Page {
public:
    explicit NewScriptPage(Workspace& workspace) : Page(workspace, "new_script", tr("Run a Command")) {
        m_start->setEnabled(false);
        m_command->setPlaceholderText("torchrun --nproc-per-node 8 train.py");
        m_command->setTabChangesFocus(true);
        m_command->setMaximumHeight(150);
        auto* example = new QPlainTextEdit(watchExample);
        for (QPlainTextEdit* text : {m_command, m_script, example}) {
            text->setFont(fixedFont());
            text->setReadOnly(text != m_command);
        }
        m_script->setLineWrapMode(QPlainTextEdit::NoWrap);
        m_scriptCard->hide();
        auto* command = new Card(tr("Command"), {m_command, makeForm(), row({{m_verdict, 1}, m_start}), Stretch()});
        command->setNote(tr("as you would type it in bash"));
        auto* inScript = new Card(tr("In your script"), {{example, 1}});
        inScript->setNote(tr("for curves, layers, alerts and Save Now"));
        QWidget* side = makePanel(column({new Card(tr("Checks"), {m_findings}), {m_scriptCard, 1}, {inScript, 1}}));
        side->setFixedWidth(520);
        setLayout(column({makeKindOfRun(workspace, true), {row({{command, 1}, side}), 1}}));
        setFocusProxy(m_command);

        const auto changed = [this] { checkSoon(); };
        connect(m_command, &QPlainTextEdit::textChanged, this, changed);
        for (const QLineEdit* edit :
             {m_folder->edit(), m_out->edit(), m_checkpoints->edit(), m_copyTo->edit(), m_onAlert})
            connect(edit, &QLineEdit::textChanged, this, changed);
        for (const QSpinBox* box : {m_restarts, m_ranks, m_gpus, m_cpus})
            connect(box, &QSpinBox::valueChanged, this, changed);
        // Paths are those of the host that serves the window.
        connect(&workspace, &Workspace::connecting, this, [this] {
            m_out->edit()->clear();
            m_needsFolder = true;
        });
    }

    bool available() const override { return false; }
    bool loaded() const override { return m_checked && backend().idle(); }

protected:
    void refresh(Selection::Changes) override {}

    void showEvent(QShowEvent*) override {
        const QString& host = workspace().host();
        m_place.choice->setItemText(0, host.isEmpty() ? tr("This machine") : printable(host));
        checkSoon();
        if (m_needsFolder)
            m_proposing = backend().send(RunPresetsRequest{m_out->path()}, [this](const RunPresetsReply& reply) {
                m_needsFolder = false;
                m_out->edit()->setText(verbatim(reply.out));
            });
    }

private:
    QFormLayout* makeForm() {
        m_folder->edit()->setPlaceholderText(tr("where Shardscope was started"));
        m_checkpoints->edit()->setPlaceholderText(tr("what the script tells, or checkpoints in the run's folder"));
        m_copyTo->edit()->setPlaceholderText(tr("s3://bucket/prefix, for each checkpoint"));
        m_onAlert->setPlaceholderText(tr("a shell command; $SHARDSCOPE_ALERT has the message"));
        m_restarts->setToolTip(tr("A failed or preempted command starts again from its newest good checkpoint"));
        m_ranks->setToolTip(tr("A checkpoint of another number of ranks is reshaped before it is resumed"));
        m_place.choice->setToolTip(tr("For another machine, choose File > Open on a Host first"));
        // The user's own launcher reads host files.
        qobject_cast<QListView*>(m_place.choice->view())->setRowHidden(1, true);
        m_place.choice->setItemData(1, 0, Qt::UserRole - 1);
        m_place.hostfile->setParent(this);
        m_place.hostfile->hide();
        m_place.labelInside();
        m_gpus->setPrefix(tr("GPUs on each: "));
        m_cpus->setPrefix(tr("cores on each: "));
        m_form->setHorizontalSpacing(14);
        m_form->setVerticalSpacing(6);
        m_form->addRow(tr("Start in"), m_folder);
        m_form->addRow(tr("Run folder"), m_out);
        m_form->addRow(tr("Checkpoints"), m_checkpoints);
        m_form->addRow(tr("Copy to"), m_copyTo);
        m_form->addRow(tr("Restarts"), m_restarts);
        m_form->addRow(tr("Ranks"), m_ranks);
        m_form->addRow(tr("On an alert"), m_onAlert);
        m_form->addRow(tr("Where"), m_place.choice);
        m_form->addRow(tr("Size"), m_slurmSize);
        m_form->addRow(tr("Queue"), m_slurmQueue);
        return m_form;
    }

    RunSpec spec() const {
        RunSpec spec{.out = m_out->path(),
                     .slurm = m_place.chosenSlurm(m_gpus->value()),
                     .script = ScriptSpec{{"bash", "-c", m_command->toPlainText().toStdString()},
                                          m_folder->path(),
                                          m_checkpoints->path(),
                                          m_restarts->value()},
                     .onAlert = m_onAlert->text().toStdString(),
                     .copyTo = m_copyTo->path()};
        if (m_ranks->value() > 0)
            spec.ranks = m_ranks->value();
        if (spec.slurm)
            spec.slurm->cpus = m_cpus->value();
        return spec;
    }

    void checkSoon() {
        m_form->setRowVisible(m_slurmSize, m_place.onSlurm());
        m_form->setRowVisible(m_slurmQueue, m_place.onSlurm());
        m_checked = false;
        m_checking = {};
        m_start->setEnabled(false);
        m_settle.start();
    }

    void showPlan(const RunPlan& plan) {
        m_checked = true;
        const QString missing = m_command->toPlainText().trimmed().isEmpty() ? tr("Type the command to run.")
                                : m_out->path().empty()                      ? tr("Choose a folder for the run.")
                                                                             : QString();
        m_findings->setFindings(plan.findings, missing.isEmpty() ? tr("Nothing stands in the way.") : QString());
        QStringList facts{plan.resume.empty() ? tr("There is no checkpoint to resume")
                                              : tr("Resumes %1").arg(qt(plan.resume))};
        if (plan.ranks > 0)
            facts << countedText(plan.ranks, "rank");
        m_verdict->setText(!plan.ready         ? tr("It cannot start; see Checks.")
                           : missing.isEmpty() ? facts.join("  ·  ")
                                               : missing);
        setLook(m_verdict, plan.ready ? "muted" : "bad");
        m_start->setEnabled(plan.ready && missing.isEmpty() && !m_starting.active());
        m_start->setText(plan.script.empty() ? tr("Start Run") : tr("Submit Slurm Job"));
        m_scriptCard->setVisible(!plan.script.empty());
        m_script->setPlainText(verbatim(plan.script));
    }

    void start() {
        m_start->setEnabled(false);
        m_starting = backend().send(
            StartRunRequest{spec()},
            [this](const RunStatus& status) {
                m_needsFolder = true;
                workspace().openRun(status.path);
            },
            [this](const QString& message) {
                emit workspace().failed(message);
                checkSoon();
            });
    }

    Delay m_settle{120, [this] {
                       m_checking =
                           backend().send(PlanRunRequest{spec()}, [this](const RunPlan& plan) { showPlan(plan); });
                   }};
    Pending m_proposing;
    Pending m_checking;
    Pending m_starting;
    bool m_checked = false;
    /// After a launch the folder is taken, so the next run needs another.
    bool m_needsFolder = true;

    QPlainTextEdit* m_command = named("command", new QPlainTextEdit);
    PathField* m_folder = new PathField(workspace(), "chdir", tr("Folder to Start In"), PathChoice::Folder);
    PathField* m_out = new PathField(workspace(), "out", tr("Run Folder"), PathChoice::NewName);
    PathField* m_checkpoints =
        new PathField(workspace(), "checkpoints", tr("Folder of Checkpoints"), PathChoice::Folder);
    PathField* m_copyTo = new PathField(workspace(), "copy_to", tr("Place for Copies"), PathChoice::Folder);
    QSpinBox* m_restarts = makeCount("restarts", 1000, tr("none"));
    QSpinBox* m_ranks = makeCount("ranks", maxRanks, tr("as the command shows"));
    QSpinBox* m_gpus = makeCount("slurm_gpus", 64, tr("no GPUs"));
    QSpinBox* m_cpus = makeCount("slurm_cpus", 4096, tr("the usual cores"));
    QLineEdit* m_onAlert = named("on_alert", new QLineEdit);
    PlaceFields m_place{workspace(), [this] { checkSoon(); }};
    QFormLayout* m_form = new QFormLayout;
    QLayout* m_slurmSize = row({m_place.nodes, m_gpus, m_cpus}, 6);
    QLayout* m_slurmQueue = row({m_place.partition, m_place.time, m_place.account}, 6);
    FindingList* m_findings = new FindingList(workspace(), 240);
    QLabel* m_verdict = named("plan_verdict", makeParagraph({}, "muted"));
    QPushButton* m_start = named("start_run", makeButton(tr("Start Run"), [this] { start(); }, "primary"));
    QPlainTextEdit* m_script = named("slurm_script", new QPlainTextEdit);
    Card* m_scriptCard = new Card(tr("Batch script"), {{m_script, 1}});
};

} // namespace

QLayout* makeKindOfRun(Workspace& workspace, bool isCommand) {
    QBoxLayout* kinds = row({}, 0);
    for (const bool command : {false, true}) {
        QPushButton* button =
            makeButton(command ? QObject::tr("Your Own Command") : QObject::tr("A Language Model"), [] {}, "tab");
        button->setCheckable(true);
        button->setChecked(command == isCommand);
        QObject::connect(button, &QPushButton::clicked, button, [&workspace, button, command, isCommand] {
            button->setChecked(command == isCommand);
            emit workspace.viewRequested(command ? "new_script" : "new_run");
        });
        kinds->addWidget(button);
    }
    kinds->addStretch();
    return kinds;
}

Page* makeNewScriptPage(Workspace& workspace) {
    return new NewScriptPage(workspace);
}

} // namespace shardscope
