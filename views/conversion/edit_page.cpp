#include "engine/messages/runs.h"
#include "views/common/theme.h"
#include "views/conversion/edit_list.h"
#include "views/conversion/job_card.h"
#include "views/inspector/inspector.h"

#include <QAction>
#include <QCheckBox>
#include <QRegularExpression>

namespace shardscope {
namespace {

/// The output goes beside the save folder. Inside it, a loader would take the result for another step.
QString editedNameFor(const std::string& source) {
    static const QRegularExpression ending(R"((\.(safetensors|pt|pth|bin|ckpt))?$)");
    static const QRegularExpression modelOfFolder(R"(/(pytorch_|adapter_)?model\.(safetensors|bin)$)");
    QString name = verbatim(source).replace("/global_step", "-step").remove(modelOfFolder);
    return name.insert(name.indexOf(ending), "-edited");
}

class EditPage : public CheckpointPage {
public:
    explicit EditPage(Workspace& workspace) : CheckpointPage(workspace, "edit", tr("Edit")) {
        m_command->setReadOnly(true);
        m_command->setFont(fixedFont());
        m_command->setAccessibleName(tr("The same on the command line"));
        m_changed->setPlaceholder(tr("No tensor has other values or another name."));
        m_changed->onOpened = [this](int at) {
            selection().setTensor(selection().catalog().names[editedTensor(at)]);
            emit this->workspace().viewRequested("tensor");
        };
        m_compare->setToolTip(tr("Compare every value before and after the edits"));
        auto* changed = new Card(tr("Tensors that change"), {{m_changed, 1}});
        changed->addControls({m_compare});
        auto* output =
            new Card(tr("Write"),
                     {row({{m_destination, 1}, m_allowLoss, m_write}),
                      {makeScrolling(column({m_remarks, Stretch{}})), 1},
                      row({{m_command, 1}, makeCopyButton(tr("Copy Command"), [this] { return m_command->text(); })})});
        output->addControls({m_needs});
        setLayout(column({{makeSplitter(Qt::Vertical, {{m_list, 40}, {changed, 26}, {output, 34}}), 1}, m_job}));

        connect(m_destination->edit(), &QLineEdit::textChanged, this, [this] { formChanged(); });
        connect(m_allowLoss, &QCheckBox::toggled, this, [this] { formChanged(); });
        connect(&workspace.jobs(), &JobList::changed, this, [this] { followJob(); });
        addAction(tr("&Write the Edited Checkpoint"), QKeySequence::Save, m_write, &QPushButton::click);
        addAction(tr("&Undo Edit"), QKeySequence::Undo, &workspace, &Workspace::undoEdit);
        addAction(tr("Re&do Edit"), QKeySequence::Redo, &workspace, &Workspace::redoEdit);
    }

    bool loaded() const override { return !m_delay.isActive() && backend().idle(); }
    Table table() const override { return m_list->table(); }

protected:
    void refresh(Selection::Changes changes) override {
        if (!(changes & Selection::Checkpoint))
            return;
        const CheckpointRef& checkpoint = selection().checkpoint();
        m_list->refresh();
        m_changed->setRowCount(selection().catalog().edited.size());
        m_compare->setEnabled(!checkpoint.edits.empty());
        if (std::exchange(m_path, checkpoint.path) != checkpoint.path) {
            m_destination->edit()->setText(editedNameFor(checkpoint.path));
            m_allowLoss->setChecked(false);
            clearLayout(m_job);
            m_running.clear();
        }
        formChanged();
    }

private:
    Index editedTensor(int at) const { return selection().catalog().edited[at]; }

    TableView* makeChangedTable() {
        // The selection may change before a hidden page hears of it.
        const auto cell = [this](std::function<QString(const CatalogReply&, Index)> text) {
            return [this, text = std::move(text)](int at) {
                const CatalogReply& catalog = selection().catalog();
                return Cell{at < std::ssize(catalog.edited) ? text(catalog, editedTensor(at)) : QString()};
            };
        };
        return new TableView(
            "changed_tensors",
            {{tr("Tensor"), 0, Column::Left, cell([](const CatalogReply& all, Index at) { return qt(all.names[at]); })},
             {tr("Shape"), 160, Column::Right,
              cell([](const CatalogReply& all, Index at) { return shapeText(all.shapes[at]); })}});
    }

    void compare() {
        selection().setBaseline(selection().checkpoint().unedited());
        emit workspace().viewRequested("compare");
    }

    /// Until the dry run has answered, the button would write something that was never shown.
    void formChanged() {
        m_previewing = {};
        m_write->setEnabled(false);
        m_delay.start();
    }

    void preview() {
        clearLayout(m_remarks);
        m_needs->clear();
        m_command->clear();
        if (selection().checkpoint().edits.empty())
            return addRemark(Tone::Note, tr("Every view shows the edits at once. The source is only ever read."));
        m_conversion.reshape = {.source = selection().checkpoint(),
                                .destination = m_destination->path(),
                                .format = std::string(sameFormat),
                                .write = {.allowLoss = m_allowLoss->isChecked()}};
        m_command->setText(verbatim(commandLineOf(m_conversion)));
        m_command->setCursorPosition(0);
        m_previewing = backend().send(
            DryRunRequest{m_conversion}, [this](const ConversionReply& reply) { showDryRun(reply); },
            [this](const QString& error) { addRemark(Tone::Bad, error); });
    }

    void showDryRun(const ConversionReply& reply) {
        constexpr std::size_t mostLines = 12;
        const bool refusesDropping = !reply.losses.empty() && !m_allowLoss->isChecked();
        m_needs->setText(tr("%1 in %2").arg(bytesText(reply.diskBytes), countedText(std::ssize(reply.files), "file")));
        for (std::size_t at = 0; at < std::min(reply.obstacles.size(), mostLines); ++at)
            addRemark(Tone::Bad, qt(reply.obstacles[at].message) + '\n' + qt(reply.obstacles[at].advice));
        if (!reply.losses.empty())
            addRemark(refusesDropping ? Tone::Bad : Tone::Warning,
                      tr("Would drop:\n") + bulletsOf(reply.losses, mostLines));
        if (!reply.warnings.empty())
            addRemark(Tone::Warning, bulletsOf(reply.warnings, mostLines, {}));
        if (!reply.settings.empty())
            addRemark(Tone::Note, tr("The run that loads it needs:\n") + bulletsOf(reply.settings, mostLines));
        m_write->setEnabled(reply.obstacles.empty() && !refusesDropping);
    }

    void addRemark(Tone tone, const QString& text) {
        auto* remark = named("remark", new Banner);
        m_remarks->addWidget(remark);
        remark->showMessage(tone, text);
    }

    void write() {
        m_write->setEnabled(false);
        workspace().jobs().start(
            m_conversion,
            [this](const std::string& id) {
                clearLayout(m_job);
                m_job->addWidget(new JobCard(workspace(), m_running = id));
            },
            [this](const QString& error) {
                emit workspace().failed(error);
                formChanged();
            });
    }

    void followJob() {
        const JobStatus* job = workspace().jobs().find(m_running);
        if (!job || job->state == JobState::Running)
            return;
        m_running.clear();
        if (job->state != JobState::Finished)
            return formChanged();
        const std::string written = job->conversion.destination();
        auto* next = named("resume_edited", new Banner);
        m_job->addWidget(next);
        const auto setsHyperparameter = [](const Edit& edit) {
            return edit.edit == EditKind::Set && !edit.setting.starts_with("step") && !edit.setting.starts_with("loss");
        };
        if (selection().run().empty())
            next->showMessage(Tone::Note, tr("Resume your job from %1.").arg(qt(written)));
        else if (std::ranges::any_of(job->conversion.source().edits, setsHyperparameter))
            next->showMessage(Tone::Note, tr("The run takes its hyperparameters from its config. Resume it with "
                                             "`shardscope train --resume`, and give them there with --set."));
        else
            next->showMessage(Tone::Good, tr("The run can go on from the edited checkpoint."), tr("Resume Run"),
                              [this, written] { workspace().resumeRun(written); });
    }

    EditList* m_list = new EditList(workspace());
    TableView* m_changed = makeChangedTable();
    QPushButton* m_compare = named("compare_edits", makeButton(tr("Compare Values"), [this] { compare(); }));
    PathField* m_destination = new PathField(workspace(), "edit_destination", tr("Destination"), PathChoice::NewName);
    QCheckBox* m_allowLoss = named("edit_allow_loss", new QCheckBox(tr("Allow dropping state")));
    QPushButton* m_write = named("write_edits", makeButton(tr("Write"), [this] { write(); }, "primary"));
    QLabel* m_needs = makeLabel({}, "muted");
    QBoxLayout* m_remarks = column({}, 6);
    QLineEdit* m_command = named("command", new QLineEdit);
    QBoxLayout* m_job = column({});

    std::string m_path;
    /// This is the id of the job that the page has started, until it ends.
    std::string m_running;
    Conversion m_conversion;
    Delay m_delay{150, [this] { preview(); }};
    Pending m_previewing;
};

} // namespace

Page* makeEditPage(Workspace& workspace) {
    return new EditPage(workspace);
}

} // namespace shardscope
