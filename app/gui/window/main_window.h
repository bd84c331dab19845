#pragma once

#include "app/gui/window/recent_items.h"
#include "views/common/page.h"

#include <QMainWindow>

class QProgressBar;
class QPushButton;
class QStackedWidget;

namespace shardscope {

class Banner;
class LinkBanner;

class MainWindow : public QMainWindow {
    Q_OBJECT
public:
    explicit MainWindow(QStringList serveCommand);
    ~MainWindow() override;

    Workspace& workspace() { return m_workspace; }
    Page* page(const QString& name) const;
    Page* currentPage() const;
    /// Without a name, the current page stays if it is available, or else the first available one comes.
    void showView(const QString& name);
    /// Returns the text of the banner over the page, if one is shown.
    QString message() const;
    /// Restores the last size and docks, and from now on remembers them and what is opened.
    void useSavedSettings();

protected:
    void closeEvent(QCloseEvent* event) override;
    void dragEnterEvent(QDragEnterEvent* event) override;
    void dropEvent(QDropEvent* event) override;

private:
    struct Tab {
        Page* page;
        QPushButton* button;
        QAction* action;
    };

    struct Dock {
        QDockWidget* widget;
        /// The user checks this action to have the dock beside a checkpoint.
        QAction* wanted;
    };

    void addDock(const char* name, const QString& title, QWidget* content);
    void restoreLayout();
    void addPages(const QList<QAction*>& startTiles);
    void followBackend();
    void updateTabs();

    // These are defined in main_window_menus.cpp.
    QList<QAction*> addFileMenu();
    void addRecentMenu(QMenu& file);
    void addViewMenu();
    void addHelpMenu();
    void chooseAndOpen(const QString& title, bool folder);
    void chooseHost();
    /// Asks for a file's name, and says how `save` went.
    void exportAs(const QString& title, const char* suffix, const QString& filter,
                  const std::function<void(const QString&)>& save);
    void exportPicture();
    void exportTable();

    Workspace m_workspace;
    RecentItems m_recent;
    Pending m_browsing;
    std::vector<Tab> m_tabs;
    std::vector<Dock> m_docks;
    QStackedWidget* m_stack;
    QWidget* m_tabStrip = nullptr;
    Banner* m_banner;
    LinkBanner* m_link;
    Banner* m_edited;
    QWidget* m_lead = nullptr;
    QProgressBar* m_progress;
    QByteArray m_defaultLayout;
    bool m_savesSettings = false;
};

} // namespace shardscope
