#include "engine/runs/launch/watchdog.h"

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

std::optional<RunOutcome> Watchdog::observe(const Pulses& pulses, double seconds) {
    const double silenceLimit = std::clamp(m_timeout, 3.0, longestSilence);
    std::vector<int> silent;
    bool starting = false;
    m_idleSeconds += seconds;
    for (std::size_t rank = 0; rank < m_seen.size(); ++rank) {
        const std::optional<Pulse>& pulse = pulses[rank];
        starting = starting || !pulse || pulse->phase == "start";
        if (!pulse)
            continue;
        Seen& seen = m_seen[rank];
        const bool progressed = pulse->progress != seen.progress;
        const bool alive = progressed || pulse->beats != seen.beats || pulse->phase == "end";
        seen = {pulse->progress, pulse->beats, alive ? 0 : seen.silentSeconds + seconds};
        if (progressed)
            m_idleSeconds = 0;
        if (seen.silentSeconds > silenceLimit)
            silent.push_back(static_cast<int>(rank));
    }
    if (!silent.empty())
        return blame(pulses, silent,
                     fmt::format("stalled: no sign of life for {:.0f} s, as when a process is suspended or its host "
                                 "is lost",
                                 silenceLimit));
    const bool stalled = m_idleSeconds > std::max(m_timeout, starting ? shortestStartTimeout : 0);
    // A suspended rank stops the others a moment before its own silence has lasted long enough.
    const bool fallingSilent = std::ranges::any_of(m_seen, [](const Seen& seen) { return seen.silentSeconds > 2; });
    if (stalled && !fallingSilent && m_idleSeconds > 2.5)
        return blameLaggards(pulses);
    return std::nullopt;
}

RunOutcome Watchdog::blameLaggards(const Pulses& pulses) const {
    // A rank is behind if it has entered fewer collectives, or has left the one that others still wait in.
    const auto position = [](const std::optional<Pulse>& pulse) {
        return pulse ? std::tuple(pulse->phase == "end", pulse->collectives, pulse->inCollective)
                     : std::tuple(false, Index{-1}, false);
    };
    const auto last = position(std::ranges::min(pulses, {}, position));
    std::vector<int> laggards;
    for (std::size_t rank = 0; rank < pulses.size(); ++rank)
        if (position(pulses[rank]) == last)
            laggards.push_back(static_cast<int>(rank));
    const std::optional<Pulse>& first = pulses[static_cast<std::size_t>(laggards.front())];
    if (!first)
        return blame(pulses, laggards, fmt::format("did not start within {:.0f} s", m_idleSeconds));
    if (laggards.size() == pulses.size() && first->inCollective)
        return blame(pulses, {},
                     fmt::format("stalled: all ranks have waited in {} for {:.0f} s, which points to the network",
                                 first->collective, m_idleSeconds));
    return blame(pulses, laggards,
                 fmt::format("stalled in {} at step {}: no progress for {:.0f} s (timeout_seconds)", first->phase,
                             first->step, m_idleSeconds));
}

RunOutcome blame(const Pulses& pulses, const std::vector<int>& ranks, std::string_view what) {
    RunOutcome outcome{.state = RunState::Failed, .ranks = rankStatusOf(pulses)};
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
