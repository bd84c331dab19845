#include "views/conversion/edit_list.h"

#include "engine/messages/analysis.h"
#include "views/inspector/parts.h"

#include <QComboBox>

namespace shardscope {
namespace {

struct OfferedEdit {
    /// A repair has no one kind, as the doctor chooses its edits. Nor has an entry of an edits file.
    std::optional<EditKind> kind;
    const char* title;
    /// The example is null if it takes no value.
    const char* example;
    /// This describes the other checkpoint, and is null if it takes none.
    const char* from;
    const char* help;
};

constexpr std::array offeredEdits{
    OfferedEdit{
        {}, "Repair", nullptr, "An earlier checkpoint, if needed", "Adds every safe fix that the doctor proposes."},
    OfferedEdit{EditKind::ResetOptimizer, "Reset optimizer", "model.layers.3.*", nullptr,
                "Starts the moments of these tensors anew, without an oversized first update."},
    OfferedEdit{EditKind::Take, "Take", "model.layers.3.*", "The checkpoint to take them from",
                "Rolls these tensors back, or grafts them, with their moments."},
    OfferedEdit{EditKind::Set, "Set", "lr=1e-5", nullptr,
                "Sets lr, weight_decay, betas, eps, step or loss_scale. group.1.lr is one group's."},
    OfferedEdit{EditKind::Rename, "Rename", R"(^module\.=)", nullptr, "Takes REGEX=REPLACEMENT."},
    OfferedEdit{EditKind::Drop, "Drop", "score.*", nullptr, "Removes these tensors and their optimizer state."},
    OfferedEdit{EditKind::ResizeVocabulary, "Resize vocabulary", "32008", nullptr, "New tokens get the mean row."},
    OfferedEdit{EditKind::FoldLora, "Fold LoRA", nullptr, "The base model, if the checkpoint lacks it",
                "Adds the adapter to its base model's weights. The optimizer's state is lost."},
    OfferedEdit{{},
                "Any edit, as JSON",
                R"({"edit": "slice", "tensors": "*.wpe.weight", "end": 512})",
                nullptr,
                "Takes one entry of an edits file, such as a slice, transpose, concatenate or split."}};

} // namespace

EditList::EditList(Workspace& workspace)
    : Card(tr("Edits")), m_workspace(workspace), m_value(named("edit_value", new QLineEdit)),
      m_from(new PathField(workspace, "edit_from", tr("The Other Checkpoint"), PathChoice::Folder)),
      m_help(makeParagraph({}, "muted")), m_outcome(named("edit_outcome", new Banner(true))) {
    const auto changeAt = [&workspace](int at) {
        const std::vector<std::string>& changes = workspace.selection().summary().changes;
        return Cell{at < std::ssize(changes) ? qt(changes[at]) : QString()};
    };
    m_table = new TableView("edit_list", {{tr("No."), 56, Column::Right, [](int at) { return countCell(at + 1); }},
                                          {tr("What it changes"), 0, Column::Left, changeAt}});
    m_table->setSortingEnabled(false);
    m_table->setPlaceholder(tr("Add an edit below, click Fix beside a finding, or right-click a tensor."));
    QStringList titles;
    for (const OfferedEdit& offered : offeredEdits)
        titles << tr(offered.title);
    m_kind = makeChoice("edit_kind", titles, [this](int) { showKind(); });
    const auto button = [](const char* name, const QString& text, std::function<void()> onClick) {
        return named(name, makeButton(text, std::move(onClick)));
    };
    m_add = button("add_edit", tr("Add"), [this] { add(); });
    m_up = button("edit_up", tr("Up"), [this] { move(-1); });
    m_down = button("edit_down", tr("Down"), [this] { move(1); });
    m_remove = button("remove_edit", tr("Remove"), [this] { move({}); });
    m_undo = button("undo_edit", tr("Undo"), [&workspace] { workspace.undoEdit(); });
    m_redo = button("redo_edit", tr("Redo"), [&workspace] { workspace.redoEdit(); });
    addControls({m_up, m_down, m_remove, m_undo, m_redo});
    body()->addWidget(m_table, 1);
    body()->addLayout(column({row({m_kind, {m_value, 1}, {m_from, 1}, m_add}), m_help, m_outcome}, 6));
    connect(m_value, &QLineEdit::returnPressed, m_add, &QPushButton::click);
    connect(m_table->selectionModel(), &QItemSelectionModel::selectionChanged, this, [this] { enableButtons(); });
    showKind();
}

void EditList::refresh() {
    m_repairing = {};
    m_table->setRowCount(m_workspace.selection().checkpoint().edits.size());
    m_table->setCurrentRow(std::exchange(m_movedTo, {}));
    enableButtons();
}

void EditList::enableButtons() {
    const std::optional<int> current = m_table->currentRow();
    m_up->setEnabled(current > 0);
    m_down->setEnabled(current && *current + 1 < std::ssize(m_workspace.selection().checkpoint().edits));
    m_remove->setEnabled(current.has_value());
    m_undo->setEnabled(m_workspace.canUndo());
    m_redo->setEnabled(m_workspace.canRedo());
}

void EditList::showKind() {
    const OfferedEdit& offered = offeredEdits.at(m_kind->currentIndex());
    m_value->clear();
    m_value->setVisible(offered.example != nullptr);
    m_value->setPlaceholderText(offered.example);
    m_from->setVisible(offered.from != nullptr);
    m_from->edit()->setPlaceholderText(tr(offered.from));
    m_help->setText(tr(offered.help));
    m_outcome->hide();
}

void EditList::add() try {
    const OfferedEdit& offered = offeredEdits.at(m_kind->currentIndex());
    const std::string value = m_value->text().trimmed().toStdString();
    const std::string from = offered.from ? m_from->path() : "";
    m_outcome->hide();
    if (!offered.kind && !offered.example)
        return repair();
    const Edit edit = offered.kind ? editOfOption(*offered.kind, value) : editOf(parseJson(value, "the edit"));
    if (edit.edit != EditKind::FoldLora || from.empty())
        return m_workspace.addEdits({edit}, from);
    CheckpointRef checkpoint = m_workspace.selection().checkpoint();
    checkpoint.base = from;
    checkpoint.edits.push_back(edit);
    m_workspace.openCheckpoint(checkpoint);
} catch (const Error& error) {
    m_outcome->showMessage(Tone::Bad, errorText(error));
}

void EditList::repair() {
    m_outcome->showMessage(Tone::Note, tr("Reading every weight and moment…"), tr("Cancel"), [this] {
        m_repairing = {};
        m_outcome->hide();
    });
    m_repairing = m_workspace.backend().send(
        RepairRequest{m_workspace.selection().checkpoint(), m_from->path()},
        [this](const RepairReply& reply) {
            if (!reply.remaining.empty())
                return m_outcome->showMessage(Tone::Bad, qt(reply.remaining.front().message) + '\n' +
                                                             qt(reply.remaining.front().advice));
            m_outcome->showMessage(Tone::Good, reply.fixed.empty()
                                                   ? tr("The doctor finds nothing to repair.")
                                                   : tr("With these edits, the doctor finds no error."));
            m_workspace.openCheckpoint(reply.repaired);
        },
        [this](const QString& error) { m_outcome->showMessage(Tone::Bad, error); });
}

void EditList::move(std::optional<int> distance) {
    const CheckpointRef& checkpoint = m_workspace.selection().checkpoint();
    std::vector<Edit> edits = checkpoint.edits;
    const int current = m_table->currentRow().value();
    m_movedTo = distance ? std::optional(current + *distance) : std::nullopt;
    if (m_movedTo)
        std::swap(edits.at(current), edits.at(*m_movedTo));
    else
        edits.erase(edits.begin() + current);
    m_workspace.setEdits(std::move(edits), checkpoint.inputs);
}

} // namespace shardscope
