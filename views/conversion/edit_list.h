#pragma once

#include "views/common/paths.h"
#include "views/common/table.h"
#include "views/common/workspace.h"

namespace shardscope {

/// The open checkpoint's edits in their order, with the means to add, move, remove and undo them.
class EditList : public Card {
public:
    explicit EditList(Workspace& workspace);

    /// Call it whenever the selection has another checkpoint, or other edits.
    void refresh();
    Table table() const { return m_table->table(); }

private:
    void showKind();
    void add();
    void repair();
    /// Moves the current edit by this many places. Without a distance, it removes it.
    void move(std::optional<int> distance);
    void enableButtons();

    Workspace& m_workspace;
    TableView* m_table;
    QComboBox* m_kind;
    QLineEdit* m_value;
    PathField* m_from;
    QLabel* m_help;
    Banner* m_outcome;
    QPushButton *m_add, *m_up, *m_down, *m_remove, *m_undo, *m_redo;
    /// This row becomes the current one once the moved edit has been accepted.
    std::optional<int> m_movedTo;
    Pending m_repairing;
};

} // namespace shardscope
