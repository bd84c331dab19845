#include "app/gui/window/main_window.h"

#include "app/gui/window/manual.h"
#include "engine/support/text.h"
#include "views/common/paths.h"
#include "views/common/remote.h"
#include "views/common/theme.h"
#include "views/common/widgets.h"

#include <QDockWidget>
#include <QFileDialog>
#include <QInputDialog>
#include <QMenuBar>
#include <QMessageBox>
#include <QSettings>
#include <QStatusBar>

namespace shardscope {

QList<QAction*> MainWindow::addFileMenu() {
    QMenu& file = *menuBar()->addMenu(tr("&File"));
    const auto add = [&](const char* name, const QString& text, const QKeySequence& keys, std::function<void()> act,
                         const QString& tip = {}) {
        QAction* action = named(name, file.addAction(text, keys, this, std::move(act)));
        action->setStatusTip(tip);
        return action;
    };
    QAction* open = add(
        "open", tr("&Open Checkpoint…"), QKeySequence::Open, [this] { chooseAndOpen(tr("Open Checkpoint"), true); },
        tr("One checkpoint or a folder of them: DeepSpeed, PyTorch, safetensors and more."));
    add("open_file", tr("Open &File…"), {"Ctrl+Shift+O"}, [this] { chooseAndOpen(tr("Open File"), false); });
    QAction* remote = add(
        "connect", tr("Open on a &Host…"), {"Ctrl+Shift+H"}, [this] { chooseHost(); },
        tr("Work on a cluster through your own ssh. Only summaries cross the link."));
    QAction* newRun = add(
        "new_run", tr("&New Run…"), QKeySequence::New, [this] { showView("new_run"); },
        tr("Start your own script, or train a built-in model with ZeRO or a 1-bit optimizer."));
    add("new_script", tr("Run a &Command…"), {"Ctrl+Shift+N"}, [this] { showView("new_script"); });
    QAction* attach = add(
        "attach", tr("&Attach to Run…"), {"Ctrl+Shift+A"}, [this] { chooseAndOpen(tr("Attach to Run"), true); },
        tr("Follow a run, look back at one, or compare a whole folder of them."));
    addRecentMenu(file);
    add("reload", tr("Re&load"), QKeySequence::Refresh, [this] { m_workspace.reload(); });
    file.addSeparator();
    add("export_picture", tr("Export &Picture…"), {"Ctrl+E"}, [this] { exportPicture(); });
    add("export_table", tr("Export &Table…"), {"Ctrl+Shift+E"}, [this] { exportTable(); });
    file.addSeparator();
    add("close", tr("&Close"), {"Ctrl+W"}, [this] { m_workspace.close(); });
    add("quit", tr("&Quit"), {"Ctrl+Q"}, [this] { close(); });
    return {open, remote, newRun, attach};
}

void MainWindow::addRecentMenu(QMenu& file) {
    QMenu* menu = file.addMenu(tr("Open &Recent"));
    connect(menu, &QMenu::aboutToShow, this, [this, menu] {
        menu->clear();
        int number = 0;
        for (const QString& path : m_recent.paths())
            menu->addAction(QString("&%1  ").arg(++number) + printable(path).replace('&', "&&"), this,
                            [this, path] { m_workspace.openAddress(path); });
        menu->addSeparator();
        menu->addAction(tr("&Clear"), &m_recent, &RecentItems::clear)->setEnabled(number > 0);
    });
}

void MainWindow::addViewMenu() {
    QMenu& view = *menuBar()->addMenu(tr("&View"));
    QMenu& go = *menuBar()->addMenu(tr("&Go"));
    for (const Dock& dock : m_docks)
        go.addActions(dock.widget->widget()->actions());
    for (const Tab& tab : m_tabs) {
        view.addAction(tab.action);
        go.addSeparator();
        go.addActions(tab.page->actions());
    }
    view.addSeparator();
    for (const Dock& dock : m_docks)
        view.addAction(dock.wanted);
    view.addAction(tr("Restore &Layout"), this, &MainWindow::restoreLayout);
    view.addSeparator();
    QAction* dark = view.addAction(tr("&Dark Theme"), {"Ctrl+Shift+D"}, this, [this](bool on) {
        applyTheme(on);
        if (m_savesSettings)
            QSettings().setValue("theme", on ? "dark" : "light");
    });
    dark->setObjectName("dark_theme");
    dark->setCheckable(true);
    dark->setChecked(theme().dark);
}

void MainWindow::addHelpMenu() {
    QMenu& help = *menuBar()->addMenu(tr("&Help"));
    help.addAction(tr("&Manual for This View"), {"F1"}, this,
                   [this] { showManual(*this, currentPage()->objectName()); });
    help.addAction(tr("&About Shardscope"), this, [this] {
        QMessageBox::about(this, tr("About Shardscope"),
                           tr("Shardscope %1\n\nAn inspector and training console for sharded training.\n"
                              "This window uses Qt and QCustomPlot, and is distributed under the GNU GPL, version 3.")
                               .arg(qt(programVersion())));
    });
}

void MainWindow::chooseAndOpen(const QString& title, bool folder) {
    const RemoteAddress last = RemoteAddress::parse(m_recent.paths().value(0));
    const QString start = last.host == m_workspace.host() ? last.path.section('/', 0, -2) : QString();
    const QString path = choosePath(m_workspace, this, title, folder ? PathChoice::Folder : PathChoice::File, start);
    if (!path.isEmpty())
        m_workspace.open(path.toStdString());
}

void MainWindow::chooseHost() {
    QStringList hosts;
    for (const QString& path : m_recent.paths())
        hosts << RemoteAddress::parse(path).host;
    hosts.removeAll("");
    hosts.removeDuplicates();
    bool chosen = false;
    const QString host =
        QInputDialog::getItem(this, tr("Open on a Host"), tr("The host, as ssh takes it, or nothing for this machine:"),
                              hosts, 0, true, &chosen);
    if (!chosen || !m_workspace.connectTo(host.trimmed()))
        return;
    // The browser waits for the login, and any prompt or banner that it brings.
    m_browsing = m_workspace.backend().send(ListFolderRequest{}, [this](const ListFolderReply&) {
        QMetaObject::invokeMethod(
            this, [this] { chooseAndOpen(tr("Open Checkpoint or Run"), true); }, Qt::QueuedConnection);
    });
}

void MainWindow::exportAs(const QString& title, const char* suffix, const QString& filter,
                          const std::function<void(const QString&)>& save) try {
    const QString path = QFileDialog::getSaveFileName(this, title, currentPage()->objectName() + suffix, filter);
    if (path.isEmpty())
        return;
    save(path);
    statusBar()->showMessage(tr("Saved %1").arg(path), 8000);
} catch (const Error& error) {
    m_banner->showMessage(Tone::Bad, errorText(error));
}

void MainWindow::exportPicture() {
    exportAs(tr("Export Picture"), ".png", tr("PNG, PDF or SVG (*.png *.pdf *.svg)"),
             [this](const QString& path) { savePicture(*currentPage()->picture(), path); });
}

void MainWindow::exportTable() {
    const Table table = currentPage()->table();
    if (table.size() < 2)
        return m_banner->showMessage(Tone::Note, tr("This view has no table to export yet."));
    exportAs(tr("Export Table"), ".csv", tr("CSV (*.csv)"), [&](const QString& path) { saveTable(table, path); });
}

} // namespace shardscope
