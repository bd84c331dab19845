#include "views/common/paths.h"

#include "views/common/widgets.h"
#include "views/common/workspace.h"

#include <QFileDialog>

namespace shardscope {

QString choosePath(Workspace&, QWidget* parent, const QString& title, PathChoice choice, const QString& start) {
    if (choice == PathChoice::Folder)
        return QFileDialog::getExistingDirectory(parent, title, start);
    if (choice == PathChoice::File)
        return QFileDialog::getOpenFileName(parent, title, start);
    return QFileDialog::getSaveFileName(parent, title, start, {}, nullptr, QFileDialog::DontConfirmOverwrite);
}

PathField::PathField(Workspace& workspace, const QString& name, const QString& title, PathChoice choice)
    : m_edit(new QLineEdit) {
    m_edit->setObjectName(name);
    QPushButton* browse = makeButton("…", [this, &workspace, title, choice] {
        if (const QString chosen = choosePath(workspace, this, title, choice, m_edit->text()); !chosen.isEmpty()) {
            m_edit->setText(chosen);
            emit m_edit->textEdited(chosen);
            emit m_edit->editingFinished();
        }
    });
    browse->setToolTip(tr("Browse"));
    browse->setAccessibleName(title);
    setLayout(row({{m_edit, 1}, browse}, 6));
    setFocusProxy(m_edit);
}

std::string PathField::path() const {
    return m_edit->text().trimmed().toStdString();
}

} // namespace shardscope
