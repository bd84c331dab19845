#pragma once

// These paths are on the machine that serves the window.

#include <QLineEdit>

namespace shardscope {

class Workspace;

enum class PathChoice { Folder, File, NewName };

/// Asks in a dialog, and returns nothing if the user gives up.
QString choosePath(Workspace& workspace, QWidget* parent, const QString& title, PathChoice choice,
                   const QString& start);

/// A line for a path, with a button that browses. It emits editingFinished() after browsing too.
class PathField : public QWidget {
public:
    PathField(Workspace& workspace, const QString& name, const QString& title, PathChoice choice);
    QLineEdit* edit() const { return m_edit; }
    /// "host:path" is taken too, for the host that serves the window.
    std::string path() const;

private:
    const Workspace& m_workspace;
    QLineEdit* m_edit;
};

} // namespace shardscope
