#include "views/common/workspace.h"

namespace shardscope {

Workspace::Workspace(QStringList serveCommand) : m_backend(std::move(serveCommand)) {
    connect(&m_backend, &Backend::failed, this, &Workspace::failed);
    connect(&m_backend, &Backend::restarted, this, &Workspace::reload);
}

void Workspace::open(const std::string& path, const QString& view) {
    if (view == "run" || view == "compression")
        openRun(path, view);
    else
        openCheckpoint({.path = path}, view);
}

void Workspace::openCheckpoint(const CheckpointRef& checkpoint, const QString& view) {
    emit opening(QString::fromStdString(checkpoint.path));
    m_opening = m_backend.send(
        InspectRequest{.checkpoint = checkpoint, .tensorLimit = 0}, [this, checkpoint, view](InspectReply summary) {
            m_selection.setCheckpoint(checkpoint, std::make_shared<InspectReply>(std::move(summary)));
            emit opened(QString::fromStdString(checkpoint.path));
            emit viewRequested(view);
        });
}

void Workspace::openRun(const std::string& folder, const QString& view) {
    if (folder != m_selection.run())
        m_selection.setCheckpoint({}, nullptr);
    m_selection.setRun(folder);
    emit opened(QString::fromStdString(folder));
    emit viewRequested(view);
}

void Workspace::reload() {
    if (!m_selection.run().empty())
        m_selection.invalidate();
    if (m_selection.hasCheckpoint())
        openCheckpoint(m_selection.checkpoint());
}

void Workspace::close() {
    m_opening = {};
    m_selection.setRun({});
    m_selection.setBaseline({});
    m_selection.setCheckpoint({}, nullptr);
    emit viewRequested({});
}

} // namespace shardscope
