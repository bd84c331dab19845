#pragma once

#include "engine/runs/watch/status.h"

namespace shardscope {

/// Judges from the ranks' heartbeats whether a run has stalled, and who holds it up. It reads no clock and no file.
class Watchdog {
public:
    Watchdog(int ranks, double timeoutSeconds);

    /// Returns a failed outcome once the run has stalled. `seconds` have passed since the last call.
    std::optional<RunOutcome> observe(const Heartbeats& heartbeats, double seconds);

private:
    struct Seen {
        Index progress = -1;
        Index beats = -1;
        double silentSeconds = 0;
    };
    RunOutcome blameLaggards(const Heartbeats& heartbeats) const;

    double m_timeout;
    std::vector<Seen> m_seen;
    double m_idleSeconds = 0;
};

/// Makes a failed outcome whose message starts with the ranks and their hosts: "rank 1 on node7 " + `what`.
RunOutcome blame(const Heartbeats& heartbeats, const std::vector<int>& ranks, std::string_view what);

} // namespace shardscope
