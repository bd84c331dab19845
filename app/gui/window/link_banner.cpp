#include "app/gui/window/link_banner.h"

#include "engine/support/text.h"
#include "views/common/remote.h"

namespace shardscope {

LinkBanner::LinkBanner(Workspace& workspace) : Banner(true), m_workspace(workspace) {
    setObjectName("link");
    connect(&workspace.backend(), &Backend::died, this,
            [this](const QString& reason, int status) { disconnected(reason, status); });
    connect(&workspace.backend(), &Backend::connected, this, [this](const QString& version) { connected(version); });
    connect(&workspace, &Workspace::connecting, this, [this](const QString& host) {
        m_retry.stop();
        hide();
        if (!host.isEmpty())
            showMessage(Tone::Note, tr("Connecting to %1…").arg(host));
    });
}

void LinkBanner::connected(const QString& version) {
    m_reached = m_workspace.host();
    m_attempts = 0;
    hide();
    if (version != qt(programVersion()) && !m_reached.isEmpty())
        showMessage(Tone::Warning,
                    tr("%1 has Shardscope %2, and this window is %3. Some views may not work.")
                        .arg(m_reached, version, qt(programVersion())),
                    tr("Copy This Version There"), [this] { copyProgram(); });
}

void LinkBanner::disconnected(const QString& reason, int status) {
    const QString host = m_workspace.host();
    const auto again = [this] { reconnect(); };
    const auto copy = [this] { copyProgram(); };
    // Trying a refused login again and again would get the account locked.
    const bool refused = reason.contains("Permission denied") || reason.contains("Host key") ||
                         reason.contains("authentication", Qt::CaseInsensitive);
    if (host.isEmpty()) {
        showMessage(Tone::Bad,
                    tr("The process that reads checkpoints (shardscope serve) has stopped; jobs and runs go on. It %1")
                        .arg(reason),
                    tr("Restart"), again);
    } else if (status == programAbsentStatus && reason.contains("shardscope")) {
        showMessage(Tone::Warning,
                    tr("%1 has no Shardscope. This one can be copied to ~/.local/share/shardscope there.").arg(host),
                    tr("Copy It There"), copy);
    } else if (reason.contains("protocol version")) {
        showMessage(
            Tone::Bad,
            tr("%1 has another version of Shardscope, which this window cannot talk to. It %2").arg(host, reason),
            tr("Copy This Version There"), copy);
    } else if (host == m_reached && !refused && (status == sshFailedStatus || status < 0)) {
        const int seconds = 1 << std::min(m_attempts++, 5);
        m_retry.start(std::chrono::seconds(seconds));
        showMessage(
            Tone::Warning,
            tr("The link to %1 dropped; jobs and runs there go on. Trying again in %2 s.").arg(host).arg(seconds),
            tr("Try Now"), again);
    } else {
        showMessage(Tone::Bad, tr("Cannot work on %1: ssh %2").arg(host, reason), tr("Try Again"), again);
    }
}

void LinkBanner::reconnect() {
    m_retry.stop();
    showMessage(Tone::Note,
                m_workspace.host().isEmpty() ? tr("Restarting…") : tr("Connecting to %1…").arg(m_workspace.host()));
    m_workspace.backend().restart();
}

void LinkBanner::copyProgram() {
    const QString host = m_workspace.host();
    showMessage(Tone::Note, tr("Copying Shardscope to %1…").arg(host));
    copyProgramTo(host, m_workspace.localProgram(), this, [this, host](const QString& error) {
        if (host != m_workspace.host())
            return;
        if (error.isEmpty())
            reconnect();
        else
            showMessage(
                Tone::Bad,
                tr("This Shardscope cannot be copied to %1, or does not run there; build one on that machine. %2")
                    .arg(host, error));
    });
}

} // namespace shardscope
