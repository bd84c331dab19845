#include "views/inspector/edit_menu.h"

#include "views/common/paths.h"
#include "views/common/widgets.h"

#include <QInputDialog>
#include <QRegularExpression>

namespace shardscope {

QMenu* makeEditMenu(Workspace& workspace, const std::string& name, std::optional<int> tensor, QWidget* parent) {
    auto* menu = named("edit_menu", new QMenu(parent));
    menu->setAttribute(Qt::WA_DeleteOnClose);
    const std::string glob = globOfName(name) + (tensor ? "" : "*");
    const auto addEdit = [&](const QString& text, EditKind kind) {
        return menu->addAction(text, [&workspace, kind, glob] { workspace.addEdits({editOfOption(kind, glob)}); });
    };
    addEdit(QObject::tr("Reset Optimizer"), EditKind::ResetOptimizer)
        ->setEnabled(!workspace.selection().summary().groups.empty());
    menu->addAction(QObject::tr("Take From…"), [&workspace, parent, glob] {
        const QString from = choosePath(workspace, parent, QObject::tr("The Checkpoint to Take From"),
                                        PathChoice::Folder, verbatim(workspace.selection().series()));
        if (!from.isEmpty())
            workspace.addEdits({editOfOption(EditKind::Take, glob)}, from.toStdString());
    });
    menu->addSeparator();
    menu->addAction(QObject::tr("Rename…"), [&workspace, parent, name, tensor] {
        QString renamed = QInputDialog::getText(parent, QObject::tr("Rename"), QObject::tr("The new name:"),
                                                QLineEdit::Normal, verbatim(name));
        if (renamed.isEmpty())
            return;
        static const QRegularExpression special(R"(([\\^$.|?*+()\[\]{}]))");
        workspace.addEdits(
            {{.edit = EditKind::Rename,
              .pattern = '^' + verbatim(name).replace(special, R"(\\1)").toStdString() + (tensor ? "$" : ""),
              .replacement = renamed.replace('\\', R"(\\)").toStdString()}});
    });
    addEdit(QObject::tr("Transpose"), EditKind::Transpose)
        ->setEnabled(tensor && workspace.selection().catalog().shapes[*tensor].size() > 1);
    addEdit(QObject::tr("Drop"), EditKind::Drop);
    return menu;
}

} // namespace shardscope
