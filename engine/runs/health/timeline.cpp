#include "engine/runs/health/health.h"
#include "engine/runs/watch/alerts.h"
#include "engine/runs/watch/status.h"
#include "engine/support/text.h"

#include <numeric>

namespace shardscope {
namespace {

constexpr std::size_t mostSteps = 24;
constexpr std::size_t mostRanks = 64;
/// A straggler is last in most steps, and the others wait for this share of a step.
constexpr double notableWait = 0.1;

using StepOfRanks = std::vector<const StepEvent*>;

std::map<Index, StepOfRanks> lastCommonSteps(const RunHistory& history) {
    std::map<Index, StepOfRanks> steps;
    for (std::size_t rank = 0; rank < history.ranks.size(); ++rank)
        for (const StepEvent& step : history.ranks[rank].recentSteps)
            if (!history.attempt().script || step.forward) {
                steps[step.step].resize(history.ranks.size());
                steps[step.step][rank] = &step;
            }
    std::erase_if(steps, [](const auto& entry) { return std::ranges::count(entry.second, nullptr) > 0; });
    while (steps.size() > mostSteps)
        steps.erase(steps.begin());
    return steps;
}

/// The ranks first meet at the start of the forward pass if weights are sharded, and otherwise in the backward pass.
/// A rank that gets to either place earlier than the last one spends the difference waiting.
std::vector<std::vector<double>> phasesOfScript(const StepOfRanks& ranks) {
    const auto loaded = [](const StepEvent* step) { return step->data.value_or(0); };
    const auto forwarded = [&](const StepEvent* step) { return loaded(step) + *step->forward; };
    const double lastLoaded = loaded(std::ranges::max(ranks, {}, loaded));
    const double lastForwarded = forwarded(std::ranges::max(ranks, {}, forwarded));
    std::vector<std::vector<double>> phases;
    for (const StepEvent* step : ranks) {
        const double backward = step->backward.value_or(0);
        const double inBackward = std::min(backward, lastForwarded - forwarded(step));
        const double inForward = std::clamp(lastLoaded - loaded(step) - inBackward, 0.0, std::max(0.0, *step->forward));
        phases.push_back({loaded(step), *step->forward - inForward, inForward + inBackward, backward - inBackward,
                          step->optimizer.value_or(0)});
    }
    return phases;
}

std::vector<std::vector<double>> phasesOfOurs(const StepOfRanks& ranks) {
    std::vector<std::vector<double>> phases;
    for (const StepEvent* step : ranks)
        phases.push_back({step->compute, step->waiting, step->communication});
    return phases;
}

/// Returns the phase in which the rank takes longest beyond the others' mean.
std::string slowPhaseOf(const TimelineReply& reply, const RankTimeline& slow) {
    std::vector<double> excess(reply.phases.size());
    for (const RankTimeline& rank : reply.ranks)
        for (const std::vector<double>& step : rank.steps)
            for (std::size_t phase = 0; phase < step.size(); ++phase)
                excess[phase] += step[phase] * (&rank == &slow ? static_cast<double>(reply.ranks.size() - 1) : -1);
    return reply.phases[static_cast<std::size_t>(std::ranges::max_element(excess) - excess.begin())];
}

void judge(TimelineReply& reply) {
    const RankTimeline& slow = *std::ranges::min_element(reply.ranks, {}, &RankTimeline::waiting);
    const auto steps = static_cast<double>(reply.steps.size());
    double seconds = 0;
    for (const std::vector<double>& step : slow.steps)
        seconds += std::reduce(step.begin(), step.end()) / steps;
    double waiting = 0;
    for (const RankTimeline& rank : reply.ranks)
        waiting += &rank == &slow ? 0 : rank.waiting / static_cast<double>(reply.ranks.size() - 1);
    const double share = seconds > 0 ? waiting / seconds : 0;
    if (reply.ranks.size() == 1) {
        reply.verdict = {Soundness::Healthy, "The run has one rank, which waits for no other."};
    } else if (share < notableWait) {
        reply.verdict = {Soundness::Healthy,
                         fmt::format("No rank holds up the others: they wait for {:.0f}% of a step.", 100 * share)};
    } else if (static_cast<double>(slow.timesLast) < 0.7 * steps) {
        reply.verdict = {Soundness::Doubtful,
                         fmt::format("The ranks wait for {:.0f}% of a step, and not always for the same one, as when "
                                     "their batches differ in length or they share cores.",
                                     100 * share)};
    } else {
        reply.straggler = slow.rank;
        reply.verdict = {Soundness::Doubtful, fmt::format("Rank {} is the straggler, and is slow in {}. It was last in "
                                                          "{} of {}, and the others wait for {:.0f}% of a step.",
                                                          slow.rank, slowPhaseOf(reply, slow), slow.timesLast,
                                                          counted(std::ssize(reply.steps), "step"), 100 * share)};
    }
}

void fill(const RunHistory& history, TimelineReply& reply) {
    reply.isInferred = history.attempt().script.has_value();
    reply.phases = reply.isInferred ? std::vector<std::string>{"data", "forward", "waiting", "backward", "step"}
                                    : std::vector<std::string>{"compute", "waiting", "communication"};
    const std::size_t waiting = reply.isInferred ? 2 : 1;
    const std::map<Index, StepOfRanks> steps = lastCommonSteps(history);
    reply.ranks.resize(steps.empty() ? 0 : history.ranks.size());
    for (const auto& [step, ranks] : steps) {
        const std::vector<std::vector<double>> phases = reply.isInferred ? phasesOfScript(ranks) : phasesOfOurs(ranks);
        const auto last =
            std::ranges::min_element(phases, {}, [&](const auto& own) { return own[waiting]; }) - phases.begin();
        reply.steps.push_back(step);
        reply.lastRanks.push_back(static_cast<int>(last));
        ++reply.ranks[static_cast<std::size_t>(last)].timesLast;
        for (std::size_t rank = 0; rank < phases.size(); ++rank) {
            reply.ranks[rank].rank = static_cast<int>(rank);
            reply.ranks[rank].steps.push_back(phases[rank]);
            reply.ranks[rank].waiting += phases[rank][waiting] / static_cast<double>(steps.size());
        }
    }
}

} // namespace

TimelineReply reportOnTimeline(const TimelineRequest& request, Task& task) {
    TimelineReply reply{
        .verdict = {Soundness::Unchecked,
                    "The ranks have reported no times yet. A script does so once it calls shardscope.watch."}};
    const RunFolder run(request.run);
    if (run.attemptCount() == 0)
        return reply;
    const RunStatus status = briefStatusOf(run);
    reply.running = status.state == RunState::Running;
    withHistory(run.path(), task, [&](const RunHistory& history) { fill(history, reply); });
    if (!reply.ranks.empty())
        judge(reply);
    if (status.activity == "stalled")
        reply.verdict = verdictOn(status, status.alerts, {}, false);
    if (reply.ranks.size() > mostRanks) {
        std::ranges::stable_sort(reply.ranks, {}, &RankTimeline::waiting);
        reply.ranks.resize(mostRanks);
    }
    return reply;
}

} // namespace shardscope
