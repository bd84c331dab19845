#include "app/gui/window/main_window.h"

#include "app/gui/window/link_banner.h"
#include "app/gui/window/pages.h"
#include "engine/messages/checkpoint.h"
#include "engine/support/text.h"
#include "views/common/remote.h"
#include "views/health/health.h"
#include "views/inspector/inspector.h"

#include <QDockWidget>
#include <QDropEvent>
#include <QMimeData>
#include <QProgressBar>
#include <QScreen>
#include <QSettings>
#include <QStackedWidget>
#include <QStatusBar>
#include <QToolBar>

namespace shardscope {
namespace {

constexpr int layoutVersion = 2;

QString droppedPath(const QMimeData& data) {
    return data.urls().value(0).toLocalFile();
}

} // namespace

MainWindow::MainWindow(QStringList serveCommand)
    : m_workspace(std::move(serveCommand)), m_stack(new QStackedWidget), m_banner(new Banner(true)),
      m_link(new LinkBanner(m_workspace)), m_edited(named("edited", new Banner)), m_progress(new QProgressBar) {
    setAcceptDrops(true);
    resize(1600, 1000);
    addPages(addFileMenu());
    addDock("summary_dock", tr("&Summary"), makeSummaryPanel(m_workspace));
    addDock("tensors_dock", tr("&Tensors"), makeTensorTree(m_workspace));
    addViewMenu();
    addHelpMenu();
    followBackend();
    connect(&m_workspace, &Workspace::viewRequested, this, &MainWindow::showView);
    connect(&m_workspace.selection(), &Selection::changed, this, &MainWindow::updateTabs);
    connect(&m_workspace.jobs(), &JobList::changed, this, &MainWindow::updateTabs);
    resizeDocks({m_docks.front().widget}, {330}, Qt::Horizontal);
    showView("start");
    nameControlsIn(*this);
    m_defaultLayout = saveState(layoutVersion);
}

MainWindow::~MainWindow() {
    // Pages and docks refer to the workspace, so they must be destroyed before it.
    m_workspace.selection().blockSignals(true);
    qDeleteAll(findChildren<QDockWidget*>());
    delete takeCentralWidget();
}

void MainWindow::addPages(const QList<QAction*>& startTiles) {
    // Qt styles all of a widget anew whenever it gets another parent, so the stack is placed while it is empty.
    m_lead = makePanel(column({makeLeadBanner(m_workspace)}));
    setCentralWidget(makePanel(column({m_link, m_banner, m_edited, m_lead, {m_stack, 1}}, 8, 10)));
    m_stack->addWidget(makeStartPage(m_workspace, m_recent, startTiles));
    QBoxLayout* tabs = row({}, 2);
    tabs->setContentsMargins(12, 0, 12, 0);
    for (const PageSlot& slot : makePages(m_workspace)) {
        Page* page = slot.page;
        const auto show = [this, page] { showView(page->objectName()); };
        const Tab tab{page, makeButton(page->windowTitle(), show, "tab"), new QAction(page->windowTitle(), this)};
        tab.button->setObjectName("tab_" + page->objectName());
        tab.button->setCheckable(true);
        tab.action->setShortcut({slot.keys});
        if (page->objectName() == "shards")
            tabs->addSpacing(20);
        connect(tab.action, &QAction::triggered, this, show);
        tabs->addWidget(tab.button);
        m_stack->addWidget(page);
        m_tabs.push_back(tab);
    }
    tabs->addStretch();
    m_tabStrip = makePanel(tabs, "strip");
    // The strip spans the window, so that no tab moves when the docks come or go.
    auto* bar = named("tab_bar", new QToolBar);
    bar->setMovable(false);
    bar->toggleViewAction()->setVisible(false);
    bar->setContentsMargins({});
    bar->layout()->setContentsMargins({});
    m_tabStrip->setSizePolicy(QSizePolicy::Expanding, QSizePolicy::Fixed);
    bar->addWidget(m_tabStrip);
    addToolBar(bar);
    m_tabStrip = bar;
}

void MainWindow::addDock(const char* name, const QString& title, QWidget* content) {
    const Dock dock{named(name, new QDockWidget(QString(title).remove('&').toUpper())), new QAction(title, this)};
    dock.widget->setWidget(content);
    dock.widget->setFeatures(QDockWidget::DockWidgetMovable);
    dock.widget->setMinimumWidth(280);
    dock.wanted->setCheckable(true);
    dock.wanted->setChecked(true);
    connect(dock.wanted, &QAction::triggered, this, &MainWindow::updateTabs);
    addDockWidget(Qt::LeftDockWidgetArea, dock.widget);
    m_docks.push_back(dock);
}

void MainWindow::restoreLayout() {
    for (const Dock& dock : m_docks)
        dock.wanted->setChecked(true);
    restoreState(m_defaultLayout, layoutVersion);
    updateTabs();
    resizeDocks({m_docks.front().widget}, {330}, Qt::Horizontal);
}

void MainWindow::followBackend() {
    Backend& backend = m_workspace.backend();
    QLabel* activity = makeLabel({}, "muted");
    m_progress->setFixedWidth(160);
    m_progress->hide();
    statusBar()->setSizeGripEnabled(false);
    statusBar()->setContentsMargins(8, 0, 12, 0);
    statusBar()->addPermanentWidget(activity);
    statusBar()->addPermanentWidget(m_progress);
    QLabel* host = makeLabel({}, "heading");
    statusBar()->addPermanentWidget(host);
    connect(&m_workspace, &Workspace::connecting, host,
            [host](const QString& name) { host->setText(name.isEmpty() ? name : tr("on %1").arg(name)); });
    const auto showActivity = [this, activity](const QString& text, double fraction) {
        activity->setText(text);
        m_progress->setRange(0, fraction < 0 ? 0 : 1000);
        m_progress->setValue(static_cast<int>(fraction * 1000));
        m_progress->setVisible(!text.isEmpty());
    };
    connect(&backend, &Backend::progressed, this, [showActivity](const ProgressBody& progress) {
        showActivity(qt(progress.phase), progress.total > 0
                                             ? static_cast<double>(progress.done) / static_cast<double>(progress.total)
                                             : -1);
    });
    connect(&backend, &Backend::becameIdle, this, [showActivity] { showActivity({}, 0); });
    connect(&m_workspace, &Workspace::opening, this, [this, showActivity](const QString& path) {
        m_banner->hide();
        showActivity(tr("Opening %1").arg(printable(path).right(80)), -1);
    });
    connect(&m_workspace, &Workspace::failed, this, [this](const QString& text) {
        // If the link is down, its banner already shows the cause.
        if (m_workspace.backend().alive())
            m_banner->showMessage(Tone::Bad, text);
    });
}

Page* MainWindow::page(const QString& name) const {
    return name.isEmpty() ? nullptr
                          : m_stack->findChild<Page*>(name == "diff" ? "compare" : name, Qt::FindDirectChildrenOnly);
}

Page* MainWindow::currentPage() const {
    return static_cast<Page*>(m_stack->currentWidget());
}

QString MainWindow::message() const {
    return m_link->failing() ? m_link->text() : m_banner->text();
}

void MainWindow::showView(const QString& name) {
    Page* wanted = page(name);
    if (!wanted && currentPage()->available() && currentPage()->objectName() != "jobs")
        wanted = currentPage();
    for (const char* first : {"run", "shards", "steps", "runs"})
        if (!wanted && page(first)->available())
            wanted = page(first);
    const Page* before = currentPage();
    m_stack->setCurrentWidget(wanted ? wanted : page("start"));
    // Hidden pages must not count, or the widest page and the docks would make the window too wide for a laptop.
    for (Page* page : m_stack->findChildren<Page*>(Qt::FindDirectChildrenOnly)) {
        const QSizePolicy::Policy policy = page == currentPage() ? QSizePolicy::Preferred : QSizePolicy::Ignored;
        page->setSizePolicy(policy, policy);
    }
    if (currentPage() != before || !focusWidget())
        currentPage()->setFocus();
    if (currentPage() != before)
        nameControlsIn(*currentPage());
    updateTabs();
}

void MainWindow::updateTabs() {
    bool anyUsable = false;
    for (const Tab& tab : m_tabs) {
        const bool current = tab.page == currentPage();
        // A checkpoint that is only planned has a layout, but no values.
        const bool needsValues = dynamic_cast<CheckpointPage*>(tab.page) && tab.page->objectName() != "partitions";
        const bool planned = m_workspace.selection().checkpoint().plannedRun.has_value();
        const bool usable = current || (tab.page->available() && !(planned && needsValues));
        const QString keys = tab.action->shortcut().toString(QKeySequence::NativeText);
        anyUsable = anyUsable || usable;
        tab.button->setVisible(usable || !keys.isEmpty());
        tab.button->setEnabled(usable);
        tab.button->setText(tab.page->windowTitle());
        tab.button->setToolTip(usable ? keys : tr("What is open has nothing for this view"));
        tab.button->setChecked(current);
        tab.action->setVisible(!keys.isEmpty());
        tab.action->setEnabled(usable);
        for (QAction* action : tab.page->actions())
            action->setEnabled(current);
    }
    m_tabStrip->setVisible(anyUsable);
    const Selection& selection = m_workspace.selection();
    const Index edits = std::ssize(selection.checkpoint().edits);
    if (edits > 0 && dynamic_cast<CheckpointPage*>(currentPage()) && currentPage()->objectName() != "edit")
        m_edited->showMessage(
            Tone::Note, tr("This is the checkpoint after %1. Nothing is written yet.").arg(qt(counted(edits, "edit"))),
            tr("Review and Write"), [this] { showView("edit"); });
    else
        m_edited->hide();
    m_lead->setVisible(selection.lead() && currentPage()->objectName() == "tensor");
    const bool besideCheckpoint = selection.hasCheckpoint() && (dynamic_cast<CheckpointPage*>(currentPage()) ||
                                                                currentPage()->objectName() == "jobs");
    // A dock that appears would otherwise widen the window to fit beside the page before.
    m_stack->layout()->activate();
    centralWidget()->layout()->activate();
    for (const Dock& dock : m_docks)
        dock.widget->setVisible(besideCheckpoint && dock.wanted->isChecked());
    const QString subject = qt(selection.hasCheckpoint() ? selection.summary().path
                               : selection.run().empty() ? selection.runs()
                                                         : selection.run());
    setWindowTitle(subject.isEmpty() ? "Shardscope"
                                     : RemoteAddress{m_workspace.host(), subject}.text() + " – Shardscope");
}

void MainWindow::useSavedSettings() {
    m_savesSettings = true;
    const QSettings settings;
    if (!restoreGeometry(settings.value("window/geometry").toByteArray()))
        resize(size().boundedTo(screen()->availableSize()));
    restoreState(settings.value("window/layout").toByteArray(), layoutVersion);
    for (const Dock& dock : m_docks)
        dock.wanted->setChecked(settings.value("window/" + dock.widget->objectName(), true).toBool());
    updateTabs();
    connect(&m_workspace, &Workspace::opened, this,
            [this](const QString& path) { m_recent.add(RemoteAddress{m_workspace.host(), path}.text()); });
}

void MainWindow::closeEvent(QCloseEvent* event) {
    if (m_savesSettings) {
        QSettings settings;
        settings.setValue("window/geometry", saveGeometry());
        settings.setValue("window/layout", saveState(layoutVersion));
        for (const Dock& dock : m_docks)
            settings.setValue("window/" + dock.widget->objectName(), dock.wanted->isChecked());
    }
    QMainWindow::closeEvent(event);
}

void MainWindow::dragEnterEvent(QDragEnterEvent* event) {
    if (!droppedPath(*event->mimeData()).isEmpty())
        event->acceptProposedAction();
}

void MainWindow::dropEvent(QDropEvent* event) {
    m_workspace.openAddress(droppedPath(*event->mimeData()));
    // After a move, the file manager would delete what was dropped.
    event->setDropAction(Qt::CopyAction);
    event->accept();
}

} // namespace shardscope
