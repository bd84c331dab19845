#include "engine/service/messages/analysis.h"
#include "views/common/table.h"
#include "views/inspector/inspector.h"
#include "views/inspector/parts.h"

namespace shardscope {
namespace {

class StepsPage : public CheckpointPage {
public:
    explicit StepsPage(Workspace& workspace) : CheckpointPage(workspace, "steps", tr("Steps")) {
        m_card->addControls({m_compare, m_open});
        m_compare->setToolTip(tr("Compare the open checkpoint with this one"));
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
            m_table->setRowCount(0);
            m_verdict->hide();
        }
        if (changes & (Selection::Series | Selection::Checkpoint))
            load();
    }
    // A run saves more while this page is out of sight.
    void showEvent(QShowEvent*) override { load(); }

private:
    const CheckpointVerdict& step(int row) const { return m_latest.checkpoints[row]; }
    bool isOpen(const CheckpointVerdict& step) const {
        return selection().hasCheckpoint() && step.path == selection().summary().path;
    }

    TableView* makeStepTable() {
        return new TableView(
            "step_list",
            {{tr("Step"), 80, Column::Right,
              [this](int row) { return step(row).step ? countCell(*step(row).step) : Cell(); }},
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
                  return Cell{.text = step(row).whole ? tr("Whole") : qt(step(row).reason),
                              .tone = step(row).whole ? Tone::Good : Tone::Bad};
              }}});
    }

    void load() {
        m_loading = {};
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
        const std::vector<CheckpointVerdict>& steps = m_latest.checkpoints;
        m_table->setRowCount(static_cast<int>(steps.size()));
        const auto current = std::ranges::find_if(
            steps, [&](const CheckpointVerdict& one) { return chosen.empty() ? isOpen(one) : one.path == chosen; });
        if (current != steps.end())
            m_table->setCurrentRow(static_cast<int>(current - steps.begin()));
        showChosen();

        QStringList lines{m_latest.path.empty()
                              ? tr("None of these is whole.")
                              : tr("The newest whole checkpoint is %1.").arg(leafText(m_latest.path))};
        for (const std::string& note : m_latest.notes)
            lines << qt(note);
        const bool newestIsWhole = !steps.empty() && steps.front().whole;
        m_verdict->showMessage(m_latest.path.empty()                ? Tone::Bad
                               : newestIsWhole && lines.size() == 1 ? Tone::Good
                                                                    : Tone::Warning,
                               lines.join('\n'));
    }

    void showChosen() {
        const std::optional<int> row = m_table->currentRow();
        m_open->setEnabled(row.has_value());
        m_compare->setEnabled(row && selection().hasCheckpoint() && !isOpen(step(*row)));
        m_findingsCard->setVisible(row && !step(*row).findings.empty());
        if (!row)
            return;
        m_findingsCard->setTitle(leafText(step(*row).path));
        m_findings->setLinked(isOpen(step(*row)));
        m_findings->setFindings(step(*row).findings);
    }

    CheckpointRef chosen() const {
        return {.path = step(*m_table->currentRow()).path,
                .rules = selection().checkpoint().rules,
                .names = selection().checkpoint().names};
    }
    void open() {
        if (m_table->currentRow())
            workspace().openCheckpoint(chosen(), "shards");
    }
    void compare() {
        selection().setBaseline(chosen());
        emit workspace().viewRequested("compare");
    }

    LatestReply m_latest;
    TableView* m_table = makeStepTable();
    Banner* m_verdict = named("newest", new Banner);
    Card* m_card = new Card(tr("Checkpoints"), {m_verdict, {m_table, 1}});
    QPushButton* m_open = named("open_step", makeButton(tr("Open"), [this] { open(); }, "primary"));
    QPushButton* m_compare = named("compare_step", makeButton(tr("Compare"), [this] { compare(); }));
    FindingList* m_findings = new FindingList(workspace(), 260);
    Card* m_findingsCard = new Card({}, {m_findings});
    Pending m_loading;
};

} // namespace

Page* makeStepsPage(Workspace& workspace) {
    return new StepsPage(workspace);
}

} // namespace shardscope
