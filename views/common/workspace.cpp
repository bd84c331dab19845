#include "views/common/workspace.h"

#include "engine/messages/checkpoint.h"
#include "engine/messages/runs.h"
#include "views/common/remote.h"
#include "views/common/widgets.h"

#include <QApplication>
#include <QMessageBox>

namespace shardscope {
namespace {

template <class T>
void append(std::vector<T>& list, std::vector<T>& more) {
    list.insert(list.end(), std::make_move_iterator(more.begin()), std::make_move_iterator(more.end()));
}

} // namespace

Workspace::Workspace(QStringList serveCommand) : m_localCommand(std::move(serveCommand)), m_backend(m_localCommand) {
    connect(&m_backend, &Backend::failed, this, &Workspace::failed);
    connect(&m_backend, &Backend::becameIdle, this, [this] {
        if (m_backend.alive())
            m_unanswered.reset();
    });
    connect(&m_backend, &Backend::restarted, this, [this] {
        if (const auto wanted = m_unanswered)
            open(wanted->first, wanted->second);
        else
            reload();
    });
}

bool Workspace::connectTo(const QString& host) try {
    if (host == m_host && m_backend.alive())
        return true;
    const QStringList command = host.isEmpty() ? m_localCommand : remoteServeCommand(host);
    close();
    m_host = host;
    m_backend.switchTo(command);
    emit connecting(host);
    return true;
} catch (const Error& error) {
    emit failed(errorText(error));
    return false;
}

void Workspace::openAddress(const QString& text, const QString& view) {
    if (const RemoteAddress address = RemoteAddress::parse(text); connectTo(address.host))
        open(address.path.toStdString(), view);
}

void Workspace::open(const std::string& path, const QString& view) {
    emit opening(QString::fromStdString(path));
    m_unanswered = {path, view};
    m_wantedElement.reset();
    m_opening = m_backend.send(IdentifyRequest{path}, [this, view](const IdentifyReply& found) {
        m_unanswered.reset();
        const bool isOfRun = found.kind == PathKind::Run && (view == "health" || view == "timeline");
        const bool viewOfRun = view == "run" || view == "compression" || isOfRun;
        const bool listsRuns = found.kind == PathKind::Runs || view == "runs";
        if (listsRuns || !found.path.starts_with(m_selection.runs() + '/'))
            m_selection.setRuns(listsRuns ? found.path : std::string());
        m_selection.setStep({});
        m_selection.setLead({});
        const bool savedNothing =
            found.kind == PathKind::Config || (found.kind == PathKind::Run && found.series.empty());
        if (listsRuns) {
            m_selection.setRun({});
            m_selection.setSeries({});
            m_selection.closeCheckpoint();
            emit opened(QString::fromStdString(found.path));
            emit viewRequested("runs");
        } else if (view == "partitions" && savedNothing) {
            const bool isRun = found.kind == PathKind::Run;
            const RunSpec spec =
                isRun ? RunSpec{.out = found.path, .resume = ""} : RunSpec{.configs = {found.path}, .ranks = 2};
            m_selection.setRun(isRun ? found.path : std::string());
            if (!isRun)
                emit configRequested(QString::fromStdString(found.path));
            m_opening = m_backend.send(PlanRunRequest{spec}, [this, view, path = found.path](const RunPlan& plan) {
                if (plan.config.isNull())
                    emit failed(qt(plan.findings.front().message));
                else
                    load({.path = path, .plannedRun = PlannedRun{plan.config, plan.ranks}}, view, path);
            });
        } else if (found.kind == PathKind::Config) {
            emit configRequested(QString::fromStdString(found.path));
            emit viewRequested("new_run");
        } else if (viewOfRun || (found.kind == PathKind::Run && view.isEmpty())) {
            openRun(found.path, viewOfRun ? view : "run");
        } else {
            const bool isRun = found.kind == PathKind::Run;
            const QString first = view.isEmpty() && found.kind == PathKind::Series ? "steps" : view;
            m_selection.setRun(isRun ? found.path : std::string());
            m_selection.setSeries(found.series);
            // The list of steps is of use even if the newest cannot be opened.
            if (first == "steps" || first == "health")
                emit viewRequested(first);
            load({.path = isRun && !found.series.empty() ? found.series : found.path}, first, found.path);
        }
    });
}

void Workspace::openCheckpoint(const CheckpointRef& checkpoint, const QString& view) {
    emit opening(QString::fromStdString(checkpoint.path));
    m_wantedElement.reset();
    // A config that is only being edited has no place among the recent items.
    const auto show = [=, this] { load(checkpoint, view, checkpoint.plannedRun ? std::string() : checkpoint.path); };
    // An older `serve` would pass over the edits, and show or write the checkpoint without them.
    if (checkpoint.edits.empty())
        show();
    else
        m_opening = m_backend.send(FormatsRequest{}, [this, show](const FormatsReply& reply) {
            reply.editsVersion >= editsVersion
                ? show()
                : emit failed(tr("The Shardscope on %1 is too old for edits.").arg(m_host));
        });
    findSeries(m_selection.run().empty() ? checkpoint.path : m_selection.run());
}

void Workspace::openElement(const CheckpointRef& checkpoint, std::string tensor, std::string role,
                            std::optional<Index> element) {
    openCheckpoint(checkpoint, "tensor");
    m_wantedElement = {std::move(tensor), std::move(role), element};
}

void Workspace::resumeRun(const std::string& checkpoint) {
    const RunReportRequest request{m_selection.run(), {.buckets = 1}, std::vector<std::string>()};
    m_resuming = m_backend.send(request, [this, checkpoint](RunReport report) {
        report.resume.resume = checkpoint;
        if (report.status.state != RunState::Running)
            return startAgain(report.resume);
        auto* question = named(
            "end_first",
            new QMessageBox(
                QMessageBox::Question, tr("Resume From an Earlier Step"),
                tr("The run is still going. End it without saving, and start it again from the earlier checkpoint?"),
                QMessageBox::Yes | QMessageBox::No, QApplication::activeWindow()));
        question->setAttribute(Qt::WA_DeleteOnClose);
        connect(question->button(QMessageBox::Yes), &QAbstractButton::clicked, this, [this, spec = report.resume] {
            m_resuming = m_backend.send(SteerRunRequest{spec.out, RunRequest::Kill, true},
                                        [this, spec](const RunStatus&) { startAgain(spec); });
        });
        question->open();
    });
}

void Workspace::startAgain(RunSpec spec) {
    m_resuming = m_backend.send(StartRunRequest{std::move(spec)}, [this](const RunStatus& status) {
        // The open checkpoint may have been set aside.
        m_selection.closeCheckpoint();
        m_selection.setBaseline({});
        m_selection.setStep({});
        m_selection.setLead({});
        openRun(status.path);
        m_selection.invalidate();
    });
}

void Workspace::setEdits(std::vector<Edit> edits, std::vector<EditInput> inputs, const QString& view) {
    CheckpointRef edited = m_selection.checkpoint();
    edited.edits = std::move(edits);
    edited.inputs = std::move(inputs);
    openCheckpoint(edited, view);
}

void Workspace::addEdits(std::vector<Edit> edits, const std::string& from, const QString& view) {
    CheckpointRef edited = m_selection.checkpoint();
    for (Edit& edit : edits) {
        if (!from.empty())
            edit.from = {inputNameFor(from, edited.inputs)};
        edited.edits.push_back(std::move(edit));
    }
    openCheckpoint(edited, view);
}

void Workspace::showEditsAt(std::size_t place) {
    if (place >= m_editHistory.size())
        return;
    m_editsWanted = place;
    openCheckpoint(m_editHistory[place]);
}

void Workspace::rememberEdits(const CheckpointRef& checkpoint) {
    if (const auto wanted = std::exchange(m_editsWanted, {}); wanted && m_editHistory[*wanted] == checkpoint) {
        m_editsShown = *wanted;
        return;
    }
    if (m_editHistory.empty() || m_editHistory.front().path != checkpoint.path) {
        m_editHistory = {checkpoint.unedited()};
        m_editsShown = 0;
    }
    if (m_editHistory[m_editsShown] != checkpoint) {
        m_editHistory.resize(++m_editsShown);
        m_editHistory.push_back(checkpoint);
    }
}

void Workspace::findSeries(const std::string& path) {
    m_findingSeries = m_backend.send(
        IdentifyRequest{path}, [this](const IdentifyReply& found) { m_selection.setSeries(found.series); },
        // Opening the path says what is wrong with it.
        [](const QString&) {});
}

void Workspace::load(const CheckpointRef& checkpoint, const QString& view, const std::string& title) {
    m_opening =
        m_backend.send(InspectRequest{.checkpoint = checkpoint, .tensorLimit = 0}, [=, this](InspectReply summary) {
            auto loading = std::make_shared<Loading>(Loading{checkpoint, view, title, std::move(summary)});
            // A save folder's newest step may change while it is on screen.
            if (checkpoint.otherFolders.empty() && !checkpoint.plannedRun.has_value())
                loading->checkpoint.path = loading->summary.path;
            loadCatalog(loading);
        });
}

void Workspace::loadCatalog(const std::shared_ptr<Loading>& loading) {
    const CatalogRequest request{.checkpoint = loading->checkpoint, .first = std::ssize(loading->catalog.names)};
    m_opening = m_backend.send(request, [this, loading](CatalogReply page) {
        CatalogReply& catalog = loading->catalog;
        catalog.total = page.total;
        append(catalog.names, page.names);
        append(catalog.shapes, page.shapes);
        append(catalog.layers, page.layers);
        append(catalog.groups, page.groups);
        append(catalog.lost, page.lost);
        append(catalog.edited, page.edited);
        if (!page.names.empty() && std::ssize(catalog.names) < catalog.total)
            return loadCatalog(loading);
        rememberEdits(loading->checkpoint);
        m_selection.setCheckpoint(loading->checkpoint, std::make_shared<InspectReply>(std::move(loading->summary)),
                                  std::make_shared<CatalogReply>(std::move(catalog)));
        if (const auto wanted = std::exchange(m_wantedElement, {}))
            m_selection.setElement(std::get<0>(*wanted), std::get<1>(*wanted), std::get<2>(*wanted));
        if (!loading->title.empty())
            emit opened(QString::fromStdString(loading->title));
        emit viewRequested(loading->view);
    });
}

void Workspace::openRun(const std::string& folder, const QString& view) {
    if (folder != m_selection.run()) {
        m_opening = {};
        m_selection.closeCheckpoint();
        m_selection.setSeries({});
        m_selection.setBaseline({});
    }
    m_selection.setRun(folder);
    findSeries(folder);
    emit opened(QString::fromStdString(folder));
    emit viewRequested(view);
}

void Workspace::reload() {
    if (!m_selection.hasCheckpoint() || !m_selection.run().empty())
        m_selection.invalidate();
    if (m_selection.hasCheckpoint())
        openCheckpoint(m_selection.checkpoint());
    else if (!m_selection.run().empty())
        findSeries(m_selection.run());
}

void Workspace::close() {
    m_opening = {};
    m_findingSeries = {};
    m_unanswered.reset();
    m_editHistory.clear();
    m_editsShown = 0;
    m_editsWanted.reset();
    m_selection.setRun({});
    m_selection.setRuns({});
    m_selection.setSeries({});
    m_selection.setBaseline({});
    m_selection.closeCheckpoint();
    emit viewRequested({});
}

} // namespace shardscope
