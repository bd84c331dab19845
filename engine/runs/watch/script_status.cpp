#include "engine/runs/folder/event_file.h"
#include "engine/runs/watch/status.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <algorithm>

namespace shardscope {
namespace {

/// A rank writes its heartbeat every second, unless it is suspended or some call keeps Python's lock.
constexpr auto longestQuiet = std::chrono::seconds(10);

std::vector<int> silentRanks(const RunFolder& run, int attempt, const Heartbeats& heartbeats) {
    // The files are compared with each other, as another host's clock may differ from ours.
    std::map<int, fs::file_time_type> times;
    auto newest = fs::file_time_type::min();
    for (int rank = 0; const std::optional<Heartbeat>& heartbeat : heartbeats) {
        if (heartbeat && heartbeat->phase != "end") {
            times[rank] = fs::last_write_time(run.heartbeatFile(attempt, rank));
            newest = std::max(newest,
                              heartbeat->process.host == hostName() ? fs::file_time_type::clock::now() : times[rank]);
        }
        ++rank;
    }
    std::vector<int> silent;
    for (const auto& [rank, time] : times)
        if (time + longestQuiet < newest)
            silent.push_back(rank);
    return silent;
}

/// A rank is behind if it is at an earlier step, has entered fewer collectives, or has come less far in its step.
std::vector<int> ranksBehind(const Heartbeats& heartbeats) {
    const auto position = [](const Heartbeat& heartbeat) {
        return std::tuple(heartbeat.step, heartbeat.collectives, heartbeat.progress);
    };
    std::multimap<std::tuple<Index, Index, Index>, int> ranks;
    for (int rank = 0; const std::optional<Heartbeat>& heartbeat : heartbeats) {
        if (heartbeat)
            ranks.emplace(position(*heartbeat), rank);
        ++rank;
    }
    std::vector<int> behind;
    for (auto [each, end] = ranks.equal_range(ranks.begin()->first); each != end; ++each)
        behind.push_back(each->second);
    // Where all stand at one place, nothing shows which of them holds up the others.
    return behind.size() == ranks.size() && heartbeats.size() > 1 ? std::vector<int>() : behind;
}

} // namespace

std::optional<RunOutcome> failureOfScript(const RunFolder& run, const Attempt& attempt, const Heartbeats& heartbeats) {
    std::vector<int> dead;
    for (int rank = 0; const std::optional<Heartbeat>& heartbeat : heartbeats) {
        if (heartbeat && livenessOf(heartbeat->process) == Liveness::Gone && !endOf(run, attempt.number, rank))
            dead.push_back(rank);
        ++rank;
    }
    std::optional<RunOutcome> reported = outcomeFromEvents(run, attempt, heartbeats);
    if (reported && reported->state != RunState::Failed)
        reported.reset();
    // A launcher kills the others when a rank fails, but a rank also fails when a peer of it is killed.
    static const RE2 lostPeer(R"((?i)by peer|broken pipe|remote process|Dist(Backend|Network)Error)");
    if (dead.empty() || (reported && !RE2::PartialMatch(reported->message, lostPeer)))
        return reported;
    return blame(heartbeats, dead, "died without a word, as when it is killed or memory runs out");
}

void describeStall(const RunFolder& run, const Attempt& attempt, const Heartbeats& heartbeats, RunStatus& status) {
    constexpr double seriousSeconds = 120;
    std::vector<int> blamed = silentRanks(run, attempt.number, heartbeats);
    const bool silent = !blamed.empty();
    double idle = INFINITY;
    for (int rank = 0; const std::optional<Heartbeat>& heartbeat : heartbeats) {
        if (heartbeat && heartbeat->phase != "end" && !std::ranges::binary_search(blamed, rank)) {
            if (heartbeat->idle <= heartbeat->patience)
                return;
            idle = std::min(idle, heartbeat->idle);
        }
        ++rank;
    }
    if (!silent && std::isinf(idle))
        return;
    if (silent)
        idle = std::chrono::duration<double>(fs::file_time_type::clock::now() -
                                             fs::last_write_time(run.heartbeatFile(attempt.number, blamed[0])))
                   .count();
    else
        blamed = ranksBehind(heartbeats);
    const Heartbeat& first = blamed.empty() ? **std::ranges::find_if(heartbeats, &std::optional<Heartbeat>::has_value)
                                            : *heartbeats[static_cast<std::size_t>(blamed[0])];
    const std::string place = fmt::format("in {} at step {}", first.phase, first.step);
    RunOutcome stall = blame(
        heartbeats, blamed,
        silent ? fmt::format("has given no sign of life for {:.0f} s, and was last {}", idle, place)
        : blamed.empty() || heartbeats.size() == 1 ? fmt::format("has stood still for {:.0f} s, {}", idle, place)
                                                   : fmt::format("{} behind, {}, and no rank has moved for {:.0f} s",
                                                                 blamed.size() > 1 ? "are" : "is", place, idle));
    for (RankStatus& rank : stall.ranks)
        if (!(silent && rank.blamed))
            rank.stack = tailOfFile(run.rankFile(attempt.number, rank.rank, "stack"),
                                    rank.rank < 8 || rank.blamed ? 16 << 10 : 0);
    status.activity = "stalled";
    status.message = stall.message;
    status.rankStatus = std::move(stall.ranks);
    status.alerts.push_back({{.severity = idle > seriousSeconds ? Severity::Error : Severity::Warning,
                              .code = std::string(stallCode),
                              .message = stall.message,
                              .advice = "If this is no long save or evaluation, the rank's Python stack shows where it "
                                        "hangs. `shardscope stop --force` ends the run.",
                              .rank = blamed.empty() ? std::nullopt : std::optional(blamed[0])},
                             first.step,
                             {},
                             attempt.number});
}

} // namespace shardscope
