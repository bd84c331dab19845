#include "engine/messages/analysis.h"
#include "views/common/table.h"
#include "views/inspector/inspector.h"
#include "views/inspector/parts.h"

namespace shardscope {
namespace {

class StepsPage : public CheckpointPage {
public:
    explicit StepsPage(Workspace& workspace) : CheckpointPage(workspace, "steps", tr("Steps")) {
        m_card->addControls({m_checkAll, m_average, m_compare, m_open});
        m_table->setSelectionMode(QAbstractItemView::ExtendedSelection);
        m_average->setToolTip(tr("Select several steps with Ctrl or Shift, and average their weights"));
        m_compare->setToolTip(tr("Compare the open checkpoint with this one"));
        m_checkAll->setToolTip(tr("Read every byte of every step, as latest --deep does"));
        setLayout(column({{m_card, 1}, m_findingsCard}));
        m_table->onOpened = [this](int) { open(); };
        connect(m_table->selectionModel(), &QItemSelectionModel::selectionChanged, this, [this] { showChosen(); });
        showChosen();
    }

    bool available() const override { return !selection().series().empty(); }
    Table table() const override { return m_table->table(); }

protected:
    void refresh(Selection::Changes changes) override {
        if (changes & Selection::Series) {
            m_latest = {};
            m_checking = {};
            m_table->setRowCount(0);
            m_verdict->hide();
        }
        // The same checkpoint again means that the files are read anew.
        if ((changes & Selection::Series) ||
            ((changes & Selection::Checkpoint) &&
             std::exchange(m_openPath, selection().summary().path) == selection().summary().path))
            m_checked.clear();
        if (changes & (Selection::Series | Selection::Checkpoint))
            load();
        else if ((changes & Selection::Findings) && !m_latest.checkpoints.empty())
            list(m_latest);
    }
    // A run saves more while this page is out of sight.
    void showEvent(QShowEvent*) override { load(); }

private:
    const CheckpointVerdict& step(int row) const { return m_latest.checkpoints[row]; }
    bool isOpen(const CheckpointVerdict& step) const {
        // What was read may be the one file of a folder, or the tag in a Trainer's.
        return selection().hasCheckpoint() && (selection().summary().path + '/').starts_with(step.path + '/');
    }

    TableView* makeStepTable() {
        return new TableView(
            "step_list",
            {{tr("Step"), 80, Column::Right, [this](int row) { return countCell(step(row).step); }},
             {tr("Checkpoint"), 250, Column::Left,
              [this](int row) {
                  return Cell{qt(step(row).path).remove(qt(selection().series()) + '/') +
                              (isOpen(step(row)) ? tr("  (open)") : "")};
              }},
             {tr("Format"), 100, Column::Left, [this](int row) { return Cell{qt(step(row).format)}; }},
             {tr("Ranks"), 190, Column::Left,
              [this](int row) {
                  return Cell{step(row).format.empty() ? QString() : topologyText(step(row).topology)};
              }},
             {tr("Size"), 100, Column::Right, [this](int row) { return bytesCell(step(row).storedBytes); }},
             {tr("Verdict"), 0, Column::Left, [this](int row) {
                  if (!step(row).whole)
                      return Cell{.text = qt(step(row).reason), .tone = Tone::Bad};
                  return step(row).deep
                             ? Cell{.text = tr("Whole; every byte was checked"), .tone = Tone::Good}
                             : Cell{.text = tr("Whole by its headers; values not checked"), .tone = Tone::Note};
              }}});
    }

    void checkAll() {
        m_verdict->showMessage(Tone::Note, tr("Reading every byte of every step…"), tr("Cancel"), [this] {
            m_checking = {};
            showVerdict();
        });
        m_checking = backend().send(
            LatestRequest{.folder = selection().series(), .deep = true, .all = true},
            [this](LatestReply reply) {
                for (const CheckpointVerdict& verdict : reply.checkpoints)
                    m_checked[verdict.path] = verdict;
                list(std::move(reply));
            },
            [this](const QString& error) { m_verdict->showMessage(Tone::Bad, error); });
    }

    /// Headers alone must not overrule what was read here or in another view.
    void addWhatWasRead(CheckpointVerdict& verdict) {
        if (!verdict.whole)
            return;
        const std::vector<Finding>& findings = selection().findings();
        const auto error = std::ranges::find(findings, Severity::Error, &Finding::severity);
        if (isOpen(verdict) && (selection().deepChecked() || error != findings.end())) {
            CheckpointVerdict& known = m_checked[verdict.path] = verdict;
            known.deep = selection().deepChecked();
            known.whole = error == findings.end();
            known.reason = known.whole ? known.reason : error->message;
            known.findings = findings;
        }
        if (const auto known = m_checked.find(verdict.path);
            known != m_checked.end() && known->second.storedBytes == verdict.storedBytes)
            verdict = known->second;
    }

    void load() {
        m_loading = {};
        m_checkAll->setEnabled(available());
        m_card->setNote(qt(selection().series()));
        m_table->setPlaceholder(available() ? tr("Reading the headers of every step…")
                                            : tr("There are no other steps beside this checkpoint."));
        if (available())
            m_loading = backend().send(
                LatestRequest{.folder = selection().series(), .all = true},
                [this](LatestReply reply) { list(std::move(reply)); },
                [this](const QString& error) { m_table->setPlaceholder(error); });
    }

    void list(LatestReply reply) {
        const std::string chosen = m_table->currentRow() ? step(*m_table->currentRow()).path : std::string();
        m_latest = std::move(reply);
        for (CheckpointVerdict& verdict : m_latest.checkpoints)
            addWhatWasRead(verdict);
        const std::vector<CheckpointVerdict>& steps = m_latest.checkpoints;
        m_table->setRowCount(steps.size());
        const auto current = std::ranges::find_if(
            steps, [&](const CheckpointVerdict& one) { return chosen.empty() ? isOpen(one) : one.path == chosen; });
        if (current != steps.end())
            m_table->setCurrentRow(static_cast<int>(current - steps.begin()));
        showChosen();
        if (!m_checking.active())
            showVerdict();
    }

    void showVerdict() {
        const std::vector<CheckpointVerdict>& steps = m_latest.checkpoints;
        const auto newest = std::ranges::find_if(steps, [](const auto& step) { return step.reason.empty(); });
        if (newest == steps.end())
            return m_verdict->showMessage(Tone::Bad, tr("None of these is whole."));
        QStringList lines{tr("The newest whole checkpoint is %1.").arg(leafText(newest->path)) +
                          (newest->deep ? QString() : tr(" Its values are not checked."))};
        for (const std::string& note : newest->path == m_latest.path ? m_latest.notes : std::vector<std::string>())
            lines << qt(note);
        m_verdict->showMessage(!steps.front().whole || lines.size() > 1 ? Tone::Warning
                               : newest->deep                           ? Tone::Good
                                                                        : Tone::Note,
                               lines.join('\n'));
    }

    void showChosen() {
        const std::optional<int> row = m_table->currentRow();
        m_open->setEnabled(row.has_value());
        m_average->setEnabled(m_table->selectedRows().size() > 1);
        m_compare->setEnabled(row && selection().hasCheckpoint() && !isOpen(step(*row)));
        m_findingsCard->setVisible(row && !step(*row).findings.empty());
        if (!row)
            return;
        m_findingsCard->setTitle(leafText(step(*row).path));
        m_findings->setLinked(isOpen(step(*row)));
        m_findings->setFindings(step(*row).findings);
    }

    CheckpointRef chosen() const { return checkpointAt(*m_table->currentRow()); }
    CheckpointRef checkpointAt(int row) const {
        return {
            .path = step(row).path, .rules = selection().checkpoint().rules, .names = selection().checkpoint().names};
    }
    void open() {
        if (m_table->currentRow())
            workspace().openCheckpoint(chosen(), "shards");
    }
    /// The newest comes first in the list, and keeps its optimizer.
    void average() {
        const std::vector<int> rows = m_table->selectedRows();
        CheckpointRef newest = checkpointAt(rows.front());
        Edit edit{.edit = EditKind::Average};
        for (std::size_t older = rows.size(); --older > 0;)
            edit.from.push_back(inputNameFor(step(rows[older]).path, newest.inputs));
        newest.edits = {edit};
        workspace().openCheckpoint(newest, "edit");
    }
    void compare() {
        selection().setBaseline(chosen());
        emit workspace().viewRequested("compare");
    }

    LatestReply m_latest;
    /// These verdicts go beyond the headers. The key is the checkpoint's path.
    std::map<std::string, CheckpointVerdict> m_checked;
    std::string m_openPath;
    TableView* m_table = makeStepTable();
    Banner* m_verdict = named("newest", new Banner);
    Card* m_card = new Card(tr("Checkpoints"), {m_verdict, {m_table, 1}});
    QPushButton* m_open = named("open_step", makeButton(tr("Open"), [this] { open(); }, "primary"));
    QPushButton* m_compare = named("compare_step", makeButton(tr("Compare"), [this] { compare(); }));
    QPushButton* m_average = named("average_steps", makeButton(tr("Average"), [this] { average(); }));
    QPushButton* m_checkAll = named("check_steps", makeButton(tr("Check All Steps"), [this] { checkAll(); }));
    FindingList* m_findings = new FindingList(workspace(), 260);
    Card* m_findingsCard = new Card({}, {m_findings});
    Pending m_loading;
    Pending m_checking;
};

} // namespace

Page* makeStepsPage(Workspace& workspace) {
    return new StepsPage(workspace);
}

} // namespace shardscope
