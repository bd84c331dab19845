#include "views/common/theme.h"
#include "views/conversion/conversion_form.h"
#include "views/conversion/flow_view.h"
#include "views/conversion/job_card.h"
#include "views/conversion/mapping_table.h"
#include "views/conversion/rule_editor.h"
#include "views/inspector/inspector.h"

#include <QComboBox>
#include <QRegularExpression>

namespace shardscope {
namespace {

constexpr std::size_t maxRemarksOfAKind = 12;

class ReshapePage : public CheckpointPage {
public:
    explicit ReshapePage(Workspace& workspace) : CheckpointPage(workspace, "reshape", tr("Reshape and Merge")) {
        m_command->setReadOnly(true);
        m_command->setFont(fixedFont());
        m_command->setAccessibleName(tr("The same on the command line"));
        m_run->setMinimumHeight(36);

        auto* options = new Card(tr("Target"), {{makeScrolling(column({m_form})), 1}, m_run});
        options->setFixedWidth(330);
        auto* outcome =
            new Card(tr("What will happen"),
                     {{makeScrolling(column({m_remarks, m_rules, Stretch{}})), 1},
                      row({{m_command, 1}, makeCopyButton(tr("Copy Command"), [this] { return m_command->text(); })})});
        outcome->addControls({m_needs});
        m_flowCard->addControls({m_shown});
        m_shown->setAccessibleName(tr("What is shown"));
        showMapping({});
        setLayout(
            row({options, {column({{makeSplitter(Qt::Vertical, {{m_flowCard, 60}, {outcome, 40}}), 1}, m_job}), 1}}));
        named("run_conversion", addAction(tr("&Start Reshape or Merge"), {"Ctrl+Return"}, m_run, &QPushButton::click));
    }

    bool loaded() const override { return !m_delay.isActive() && backend().idle(); }
    QWidget* picture() override { return m_flowCard; }

    Table table() const override {
        if (!m_mapping->isHidden())
            return m_mapping->table();
        Table rows{{"First source rank", "Last source rank", "First target rank", "Last target rank", "Bytes"}};
        const PlanFlowReply& plan = m_flow->flow();
        for (const BandFlow& flow : plan.flows) {
            const FlowBand& from = plan.sources[flow.source];
            const FlowBand& to = plan.targets[flow.target];
            QStringList& cells = rows.emplace_back();
            for (const Index number : std::initializer_list<Index>{from.rankBegin, from.rankEnd - 1, to.rankBegin,
                                                                   to.rankEnd - 1, flow.bytes})
                cells << QString::number(number);
        }
        return rows;
    }

protected:
    void refresh(Selection::Changes changes) override {
        if (!selection().hasCheckpoint())
            return;
        if (!(changes & Selection::Checkpoint)) {
            if (changes & Selection::Findings)
                formChanged();
            return;
        }
        themeChanged();
        m_source.edits = selection().checkpoint().edits;
        m_source.inputs = selection().checkpoint().inputs;
        if (m_source.path == selection().checkpoint().path && m_host == workspace().host())
            return formChanged();
        m_source = selection().checkpoint();
        m_host = workspace().host();
        clearLayout(m_job);
        m_rules->hide();
        m_flow->setMessage(tr("Planning…"));
        m_form->reset(selection().summary());
    }

    void themeChanged() override { m_flow->setColours(MapColours::byLayerInShades(selection().catalog())); }

private:
    void formChanged() {
        // Until the dry run has answered, the button would start something that was never shown.
        m_previewing = {};
        m_run->setEnabled(false);
        m_delay.start();
    }

    void preview() {
        if (!selection().hasCheckpoint())
            return;
        try {
            m_conversion = m_form->conversion(m_source);
        } catch (const Error& error) {
            m_command->clear();
            showRefusal(errorText(error));
            return;
        }
        m_run->setText(m_conversion.merge ? tr("Merge") : tr("Reshape"));
        m_command->setText(verbatim(commandLineOf(m_conversion)));
        m_command->setCursorPosition(0);
        m_needs->setText(tr("Planning…"));
        m_previewing = backend().send(
            DryRunRequest{m_conversion}, [this](const ConversionReply& reply) { showDryRun(reply); },
            [this](const QString& error) { showRefusal(error); });
    }

    void showDryRun(const ConversionReply& reply) {
        clearLayout(m_remarks);
        m_needs->setText(reply.files.empty()
                             ? QString()
                             : tr("%1 on disk in %2, using %3 of memory")
                                       .arg(bytesText(reply.diskBytes), countedText(std::ssize(reply.files), "file"),
                                            bytesText(reply.memoryBytes)) +
                                   (reply.ranks > 1 ? tr(" in each of %1 processes").arg(reply.ranks) : QString()));
        for (std::size_t obstacle = 0; obstacle < std::min(reply.obstacles.size(), maxRemarksOfAKind); ++obstacle)
            showObstacle(reply.obstacles[obstacle]);
        const bool refusesDropping = !reply.losses.empty() && !allowsDropping();
        if (refusesDropping)
            addRemark(Tone::Bad, tr("This target cannot keep everything that the source holds."), tr("Allow Dropping"),
                      [this] { m_form->allowLoss(); });
        addRemarks(Tone::Warning, tr("Would drop:"), reply.losses);
        showSourceHealth(reply.obstacles.empty() && reply.losses.empty());
        addRemarks(Tone::Note, tr("With these edits:"), reply.changes);
        addRemarks(Tone::Warning, {}, reply.warnings);
        addRemarks(Tone::Note, tr("The run that loads it needs:"), reply.settings);
        m_run->setEnabled(reply.obstacles.empty() && !refusesDropping);
        showMapping(reply.mapping);
        loadFlow(reply);
    }

    void showMapping(const std::vector<MappedTensors>& mapping) {
        m_mapping->setMapping(mapping);
        m_shown->setVisible(!mapping.empty());
        showPicture();
    }

    void showPicture() {
        const bool showsTensors = !m_shown->isHidden() && m_shown->currentIndex() == 0;
        m_mapping->setVisible(showsTensors);
        m_flow->setVisible(!showsTensors);
        m_flowCard->setTitle(showsTensors ? tr("Mapping of the tensors") : tr("Flow between ranks"));
        m_flowCard->setNote(showsTensors ? tr("Masters and moments follow their tensors.") : m_flowNote);
    }

    bool allowsDropping() const {
        return m_conversion.merge ? m_conversion.merge->write.allowLoss
                                  : m_conversion.reshape && m_conversion.reshape->write.allowLoss;
    }

    void showSourceHealth(bool ready) {
        const std::vector<Finding>& findings = selection().findings();
        const auto showWhy = [this] { emit workspace().viewRequested("shards"); };
        if (const Finding* found = nonFiniteErrorIn(findings)) {
            addRemark(Tone::Bad, tr("The source holds NaN or Inf, which would be copied: ") + qt(found->message),
                      tr("Why?"), showWhy);
        } else if (const auto error = std::ranges::find(findings, Severity::Error, &Finding::severity);
                   error != findings.end()) {
            addRemark(Tone::Bad, tr("The source is damaged: ") + qt(error->message), tr("Why?"), showWhy);
        } else if (ready) {
            const QString text =
                m_conversion.merge ? tr("Ready. The source is only read.")
                                   : tr("Ready. No weight, master or moment is dropped, and the source is only read.");
            if (selection().deepChecked())
                addRemark(Tone::Good, text);
            else
                addRemark(Tone::Note, text + tr(" Its values are not checked."));
        }
    }

    void showObstacle(const Finding& obstacle) {
        if (obstacle.code == "replicas_differ") {
            Banner* remark = addRemark(Tone::Bad, qt(obstacle.message), tr("Take the First"),
                                       [this] { m_form->chooseReplicas(ReplicaChoice::First); });
            remark->layout()->addWidget(
                makeButton(tr("Take the Mean"), [this] { m_form->chooseReplicas(ReplicaChoice::Mean); }));
        } else if (obstacle.code == "missing_rule") {
            addRemark(Tone::Bad, qt(obstacle.message));
            m_rules->edit(m_source);
        } else {
            addFault(qt(obstacle.message) + (obstacle.advice.empty() ? "" : '\n' + qt(obstacle.advice)));
        }
    }

    void showRefusal(const QString& reason) {
        clearLayout(m_remarks);
        m_needs->clear();
        m_flowNote.clear();
        showMapping({});
        m_flow->setMessage(tr("There is no plan for this target."));
        const InspectReply& source = selection().summary();
        if (!source.whole) {
            addRemark(Tone::Bad, reason, tr("Why?"), [this] { emit workspace().viewRequested("shards"); });
            if (reason.contains("--allow-loss") && !allowsDropping())
                addRemark(Tone::Warning, tr("What is left of it can be written."), tr("Allow Dropping"),
                          [this] { m_form->allowLoss(); });
        } else if ((source.topology.tp > 1 || (m_conversion.reshape && m_conversion.reshape->tp)) &&
                   reason.contains("rule")) {
            // Further lines are a rule file to fill in, which the editor asks for instead.
            addRemark(Tone::Bad, reason.section('\n', 0, 0));
            m_rules->edit(m_source);
        } else {
            addFault(reason);
        }
    }

    /// The engine names its flags, whose fields may be folded away.
    void addFault(const QString& text) {
        static const QRegularExpression folded("--(model|base|names|set|plain|transformer-impl|[a-z]+-[a-z]+-size)\\b");
        addRemark(Tone::Bad, text, text.contains(folded) ? tr("More Options") : QString(),
                  [this] { m_form->showMore(); });
    }

    void loadFlow(const ConversionReply& dryRun) {
        const InspectReply& source = selection().summary();
        const auto titleOf = [](const std::string& format, const Topology& topology) {
            return qt(format) + (topology.zeroStage ? tr(" ZeRO-%1").arg(*topology.zeroStage) : QString()) + ", " +
                   topologyText(topology);
        };
        m_previewing = backend().send(
            PlanFlowRequest{m_conversion},
            [this, from = titleOf(source.format, source.topology),
             to = titleOf(dryRun.format, dryRun.topology)](PlanFlowReply flow) {
                m_flowNote = tr("From the plan that will run. Point at a rank to follow its bytes.");
                showPicture();
                m_flow->setFlow(std::move(flow), tr("From ") + from, tr("To ") + to);
            },
            [this](const QString&) {
                m_flow->setMessage(tr("There is no plan until what is named below is settled."));
            });
    }

    Banner* addRemark(Tone tone, const QString& text, const QString& action = {}, std::function<void()> onAction = {}) {
        auto* remark = named("remark", new Banner);
        m_remarks->addWidget(remark);
        remark->showMessage(tone, text, action, std::move(onAction));
        return remark;
    }

    void addRemarks(Tone tone, const QString& heading, const std::vector<std::string>& lines) {
        if (!lines.empty())
            addRemark(tone, heading.isEmpty() ? bulletsOf(lines, maxRemarksOfAKind, {})
                                              : heading + '\n' + bulletsOf(lines, maxRemarksOfAKind));
    }

    void run() {
        m_run->setEnabled(false);
        workspace().jobs().start(
            m_conversion,
            [this](const std::string& id) {
                clearLayout(m_job);
                m_job->addWidget(new JobCard(workspace(), id));
                // A job that left nothing behind can be tried again as it is.
                auto* watcher = new QObject(m_job->itemAt(0)->widget());
                connect(&workspace().jobs(), &JobList::changed, watcher, [this, id, watcher] {
                    const JobStatus* job = workspace().jobs().find(id);
                    if (job && job->state == JobState::Running)
                        return;
                    workspace().jobs().disconnect(watcher);
                    if (job && job->state != JobState::Finished)
                        formChanged();
                });
            },
            [this](const QString& error) {
                emit workspace().failed(error);
                formChanged();
            });
    }

    ConversionForm* m_form = new ConversionForm(workspace(), [this] { formChanged(); });
    FlowView* m_flow = new FlowView;
    MappingTable* m_mapping = new MappingTable;
    QComboBox* m_shown = makeChoice("shown", {tr("Tensors"), tr("Ranks")}, [this](int) { showPicture(); });
    Card* m_flowCard = new Card({}, {{m_flow, 1}, {m_mapping, 1}});
    QString m_flowNote;
    RuleEditor* m_rules = new RuleEditor(workspace(), [this](Attachment rules) {
        m_source.rules = std::move(rules);
        formChanged();
    });
    QLabel* m_needs = named("needs", new ElidedLabel("muted"));
    QBoxLayout* m_remarks = column({}, 6);
    QLineEdit* m_command = named("command", new QLineEdit);
    QPushButton* m_run = named("run", makeButton({}, [this] { run(); }, "primary"));
    QBoxLayout* m_job = column({});

    /// This is the selected checkpoint, with the split rules that were given here.
    CheckpointRef m_source;
    QString m_host;
    Conversion m_conversion;
    Delay m_delay{150, [this] { preview(); }};
    Pending m_previewing;
};

} // namespace

Page* makeReshapePage(Workspace& workspace) {
    return new ReshapePage(workspace);
}

} // namespace shardscope
