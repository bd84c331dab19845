#pragma once

#include "engine/messages/health.h"
#include "views/common/backend.h"
#include "views/common/widgets.h"

namespace shardscope {

/// The magnitudes of one layer's moments and update, as a ridge for each saved step.
class Distributions : public Card {
public:
    explicit Distributions(Backend& backend);
    /// An empty layer clears it.
    void showLayer(const DistributionsRequest& request);
    const DistributionsReply& reply() const { return m_reply; }

private:
    class Ridges;

    Backend& m_backend;
    DistributionsReply m_reply;
    QString m_placeholder;
    Pending m_pending;
};

} // namespace shardscope
