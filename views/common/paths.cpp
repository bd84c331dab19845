#include "views/common/paths.h"

#include "views/common/remote.h"
#include "views/common/table.h"
#include "views/common/workspace.h"

#include <QFileDialog>

namespace shardscope {
namespace {

/// Browses the folders of the machine that `serve` runs on.
class FolderDialog : public QDialog {
public:
    FolderDialog(Workspace& workspace, QWidget* parent, PathChoice choice, const QString& start)
        : QDialog(parent), m_backend(workspace.backend()), m_choice(choice) {
        setObjectName("browser");
        resize(680, 520);
        QPushButton* up =
            named("up", makeButton(tr("Up"), [this] { enter(verbatim(m_folder.path).section('/', 0, -2) + '/'); }));
        QPushButton* choose = named("choose", makeButton(tr("Choose"), [this] { accept(); }, "primary"));
        QPushButton* cancel = makeButton(tr("Cancel"), [this] { reject(); });
        for (QPushButton* button : {up, choose, cancel})
            button->setAutoDefault(false);
        m_list->setHeaderHidden(true);
        m_list->setPlaceholder(tr("Reading…"));
        setLayout(column({row({makeLabel(workspace.host() + ':', "heading"), {m_path, 1}, up}),
                          m_problem,
                          {m_list, 1},
                          row({Stretch{}, cancel, choose})},
                         10, 16));

        connect(m_path, &QLineEdit::returnPressed, this, [this] { enter(m_path->text()); });
        m_list->onPicked = [this](int row) { m_path->setText(pathOf(row)); };
        m_list->onOpened = [this](int row) {
            m_path->setText(pathOf(row));
            if (isFolder(row))
                enter(pathOf(row));
            else if (m_choice != PathChoice::NewName)
                accept();
        };
        if (choice == PathChoice::NewName)
            m_name = start.section('/', -1);
        enter(choice == PathChoice::Folder ? start : start.section('/', 0, -2));
    }

    QString path() const { return m_path->text(); }

private:
    bool isFolder(int row) const { return row < std::ssize(m_folder.folders); }
    QString nameOf(int row) const {
        return verbatim(isFolder(row) ? m_folder.folders[row] : m_folder.files[row - m_folder.folders.size()]);
    }
    QString within(const QString& name) const {
        return verbatim(m_folder.path) + (m_folder.path == "/" || name.isEmpty() ? "" : "/") + name;
    }
    QString pathOf(int row) const { return within(nameOf(row)); }

    void enter(const QString& folder) {
        m_listing = m_backend.send(
            ListFolderRequest{folder.toStdString()},
            [this](ListFolderReply reply) {
                m_folder = std::move(reply);
                m_list->setRowCount(m_folder.folders.size() + m_folder.files.size());
                m_list->setPlaceholder(tr("This folder is empty."));
                m_path->setText(within(m_name));
                m_problem->hide();
                if (!m_folder.complete)
                    m_problem->showMessage(Tone::Note, tr("This folder has too many entries to list them all."));
            },
            [this](const QString& error) {
                m_problem->showMessage(Tone::Bad, error, tr("Home"), [this] { enter({}); });
            });
    }

    Backend& m_backend;
    PathChoice m_choice;
    /// The new name goes along from folder to folder.
    QString m_name;
    ListFolderReply m_folder;
    QLineEdit* m_path = named("folder", new QLineEdit);
    Banner* m_problem = new Banner;
    TableView* m_list = new TableView("entries", {{tr("Name"), 0, Column::Left, [this](int row) {
                                                       return Cell{printable(nameOf(row)) + (isFolder(row) ? "/" : "")};
                                                   }}});
    Pending m_listing;
};

} // namespace

QString choosePath(Workspace& workspace, QWidget* parent, const QString& title, PathChoice choice,
                   const QString& start) {
    if (!workspace.host().isEmpty()) {
        FolderDialog dialog(workspace, parent, choice, start);
        dialog.setWindowTitle(title);
        return dialog.exec() == QDialog::Accepted ? dialog.path() : QString();
    }
    if (choice == PathChoice::Folder)
        return QFileDialog::getExistingDirectory(parent, title, start);
    if (choice == PathChoice::File)
        return QFileDialog::getOpenFileName(parent, title, start);
    return QFileDialog::getSaveFileName(parent, title, start, {}, nullptr, QFileDialog::DontConfirmOverwrite);
}

PathField::PathField(Workspace& workspace, const QString& name, const QString& title, PathChoice choice)
    : m_workspace(workspace), m_edit(named(name, new QLineEdit)) {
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
    const RemoteAddress address = RemoteAddress::parse(m_edit->text().trimmed());
    return (address.host == m_workspace.host() ? address.path : address.text()).toStdString();
}

} // namespace shardscope
