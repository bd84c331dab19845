#pragma once

#include "views/common/job_list.h"
#include "views/common/selection.h"

namespace shardscope {

/// What pages share: the backend, the selection, and the means to ask things of the window around them.
class Workspace : public QObject {
    Q_OBJECT
public:
    explicit Workspace(QStringList serveCommand);

    Backend& backend() { return m_backend; }
    Selection& selection() { return m_selection; }
    JobList& jobs() { return m_jobs; }

    /// All paths below are on this host, which is empty for this machine.
    const QString& host() const { return m_host; }
    /// Returns the `shardscope` of this machine.
    QString localProgram() const { return m_localCommand.value(0); }
    /// Closes what is open, unless that host serves already. An invalid name emits failed() and returns false.
    bool connectTo(const QString& host);
    /// Accepts a path on this machine, or "host:path".
    void openAddress(const QString& address, const QString& view = {});

    /// Opens whatever is there, in place of what is open, and shows `view` or else the one that suits it.
    void open(const std::string& path, const QString& view = {});
    /// An open run stays open beside it. Without a `view`, the current one stays if it can.
    void openCheckpoint(const CheckpointRef& checkpoint, const QString& view = {});
    void openRun(const std::string& folder, const QString& view = "run");
    /// Opens the checkpoint, and shows that element of it in the view "tensor".
    void openElement(const CheckpointRef& checkpoint, std::string tensor, std::string role,
                     std::optional<Index> element);
    /// Starts the open run again from a checkpoint. If it still runs, the user is asked whether to end it first.
    void resumeRun(const std::string& checkpoint);
    /// Shows the open checkpoint as these edits leave it. Edits that are refused emit failed(), and change nothing.
    void setEdits(std::vector<Edit> edits, std::vector<EditInput> inputs, const QString& view = {});
    /// Appends edits. Those that take values from elsewhere get the checkpoint at `from` as their input.
    void addEdits(std::vector<Edit> edits, const std::string& from = {}, const QString& view = {});
    bool canUndo() const { return m_editsShown > 0; }
    bool canRedo() const { return m_editsShown + 1 < m_editHistory.size(); }
    void undoEdit() { showEditsAt(m_editsShown - 1); }
    void redoEdit() { showEditsAt(m_editsShown + 1); }
    /// Reads everything again and keeps the selection.
    void reload();
    void close();

signals:
    /// Emit it to bring a page to the front, by name.
    void viewRequested(const QString& name);
    /// Emit it to put a banner over the page.
    void failed(const QString& message);
    /// A run's config was opened, for the page "new_run" to take.
    void configRequested(const QString& path);
    void connecting(const QString& host);
    void opening(const QString& path);
    void opened(const QString& path);

private:
    struct Loading {
        CheckpointRef checkpoint;
        QString view;
        /// The title is the path that was asked for.
        std::string title;
        InspectReply summary;
        CatalogReply catalog = {};
    };

    void load(const CheckpointRef& checkpoint, const QString& view, const std::string& title);
    void loadCatalog(const std::shared_ptr<Loading>& loading);
    void rememberEdits(const CheckpointRef& checkpoint);
    void showEditsAt(std::size_t place);
    void startAgain(RunSpec spec);
    void findSeries(const std::string& path);

    QStringList m_localCommand;
    QString m_host;
    /// This keeps the path and view that open() was last asked for, until `serve` has answered.
    std::optional<std::pair<std::string, QString>> m_unanswered;
    Backend m_backend;
    Selection m_selection;
    JobList m_jobs{m_backend};
    /// These are the states of one checkpoint that Undo and Redo go through.
    std::vector<CheckpointRef> m_editHistory;
    std::size_t m_editsShown = 0;
    std::optional<std::size_t> m_editsWanted;
    /// This is selected as soon as the checkpoint that is being opened is there.
    std::optional<std::tuple<std::string, std::string, std::optional<Index>>> m_wantedElement;
    Pending m_resuming;
    Pending m_opening;
    Pending m_findingSeries;
};

} // namespace shardscope
