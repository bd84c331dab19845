#pragma once

#include "views/common/widgets.h"
#include "views/common/workspace.h"

namespace shardscope {

/// Says when `serve` has stopped or cannot be reached, and offers the remedy. A dropped link is tried again by itself.
class LinkBanner : public Banner {
public:
    explicit LinkBanner(Workspace& workspace);
    /// Returns true while the banner reports a failure, rather than a wait.
    bool failing() const { return !isHidden() && !m_workspace.backend().alive(); }

private:
    void disconnected(const QString& reason, int status);
    void connected(const QString& version);
    void reconnect();
    void copyProgram();

    Workspace& m_workspace;
    /// Only a host that has answered once is tried again without asking.
    QString m_reached;
    int m_attempts = 0;
    Delay m_retry{0, [this] { reconnect(); }};
};

} // namespace shardscope
