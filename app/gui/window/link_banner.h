#pragma once

#include "views/common/widgets.h"
#include "views/common/workspace.h"

namespace shardscope {

/// Says when `serve` has stopped or cannot be reached, and offers the remedy. A dropped link is tried again by itself.
class LinkBanner : public Banner {
public:
    explicit LinkBanner(Workspace& workspace);
    /// Whether it tells of a failure, rather than of waiting.
    bool failing() const { return !isHidden() && !m_workspace.backend().alive(); }

private:
    void lost(const QString& reason, int status);
    void connected(const QString& version);
    void reconnect();
    void copyProgram();

    Workspace& m_workspace;
    /// The host that has answered; a link that never worked is not tried again unasked.
    QString m_reached;
    int m_attempts = 0;
    QTimer m_retry;
};

} // namespace shardscope
