#pragma once

#include "engine/training/collectives/transport.h"

namespace shardscope::training {

/// A transport whose collectives block a thread of the host. One thread serves all groups, in order, so that they can
/// overlap with computing. Make it with std::make_shared.
class HostTransport : public Transport, public std::enable_shared_from_this<HostTransport> {
public:
    std::unique_ptr<Transfer> start(Collective collective, bool overlap) override;
    /// Returns when no collective is under way.
    static void drain();

protected:
    /// Waits for the other ranks, and tells whether they gave the same number.
    virtual bool meet(Index signature) const = 0;
    virtual void exchange(const Collective& collective) const = 0;
};

} // namespace shardscope::training
