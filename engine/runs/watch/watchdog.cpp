#include "engine/runs/watch/status.h"
#include "engine/support/text.h"

#include <algorithm>

namespace shardscope {
namespace {

/// A rank beats once a second whatever it computes, so its silence need not be borne for as long as slow progress.
constexpr double longestSilence = 60;
/// Loading libtorch from a cold network disk is slow, whatever the time-out for a step is.
constexpr double shortestStartTimeout = 120;

} // namespace

Watchdog::Watchdog(int ranks, double timeoutSeconds)
    : m_timeout(timeoutSeconds), m_seen(static_cast<std::size_t>(ranks)) {}

std::optional<RunOutcome> Watchdog::observe(const Heartbeats& heartbeats, double seconds) {
    const double silenceLimit = std::clamp(m_timeout, 3.0, longestSilence);
    std::vector<int> silent;
    bool starting = false;
    m_idleSeconds += seconds;
    for (std::size_t rank = 0; rank < m_seen.size(); ++rank) {
        const std::optional<Heartbeat>& heartbeat = heartbeats[rank];
        starting = starting || !heartbeat || heartbeat->phase == "start";
        if (!heartbeat)
            continue;
        Seen& seen = m_seen[rank];
        const bool progressed = heartbeat->progress != seen.progress;
        const bool alive = progressed || heartbeat->beats != seen.beats || heartbeat->phase == "end";
        seen = {heartbeat->progress, heartbeat->beats, alive ? 0 : seen.silentSeconds + seconds};
        if (progressed)
            m_idleSeconds = 0;
        if (seen.silentSeconds > silenceLimit)
            silent.push_back(static_cast<int>(rank));
    }
    if (!silent.empty())
        return blame(heartbeats, silent,
                     fmt::format("stalled: no sign of life for {:.0f} s, as when a process is suspended or its host "
                                 "is unreachable",
                                 silenceLimit));
    const bool stalled = m_idleSeconds > std::max(m_timeout, starting ? shortestStartTimeout : 0);
    // A suspended rank stops the others a moment before its own silence has lasted long enough.
    const bool fallingSilent = std::ranges::any_of(m_seen, [](const Seen& seen) { return seen.silentSeconds > 2; });
    if (stalled && !fallingSilent && m_idleSeconds > 2.5)
        return blameLaggards(heartbeats);
    return std::nullopt;
}

RunOutcome Watchdog::blameLaggards(const Heartbeats& heartbeats) const {
    // A rank is behind if it has entered fewer collectives, or has left the one that others still wait in.
    const auto position = [](const std::optional<Heartbeat>& heartbeat) {
        return heartbeat ? std::tuple(heartbeat->phase == "end", heartbeat->collectives, heartbeat->inCollective)
                         : std::tuple(false, Index{-1}, false);
    };
    const auto last = position(std::ranges::min(heartbeats, {}, position));
    std::vector<int> laggards;
    for (std::size_t rank = 0; rank < heartbeats.size(); ++rank)
        if (position(heartbeats[rank]) == last)
            laggards.push_back(static_cast<int>(rank));
    const std::optional<Heartbeat>& first = heartbeats[static_cast<std::size_t>(laggards.front())];
    if (!first)
        return blame(heartbeats, laggards, fmt::format("did not start within {:.0f} s", m_idleSeconds));
    if (laggards.size() == heartbeats.size() && first->inCollective)
        return blame(heartbeats, {},
                     fmt::format("stalled: all ranks have waited in {} for {:.0f} s, which points to the network",
                                 first->collective, m_idleSeconds));
    return blame(heartbeats, laggards,
                 fmt::format("stalled in {} at step {}: no progress for {:.0f} s (timeout_seconds)", first->phase,
                             first->step, m_idleSeconds));
}

RunOutcome blame(const Heartbeats& heartbeats, const std::vector<int>& ranks, std::string_view what) {
    RunOutcome outcome{.state = RunState::Failed, .ranks = rankStatusOf(heartbeats)};
    std::vector<std::string> names;
    for (const int rank : ranks) {
        RankStatus& status = outcome.ranks.at(static_cast<std::size_t>(rank));
        status.blamed = true;
        names.push_back(fmt::format("rank {}{}{}", rank, status.host.empty() ? "" : " on ", status.host));
    }
    outcome.message = fmt::format("{} {}", names.empty() ? "the run" : joinFirst(names, 4), what);
    return outcome;
}

} // namespace shardscope
