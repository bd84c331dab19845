#include "engine/analysis/doctor/doctor.h"
#include "engine/runs/watch/alerts.h"
#include "engine/support/text.h"

#include <cmath>

namespace shardscope {
namespace {

std::string sentenceOf(std::string_view message) {
    std::string sentence(message.substr(0, std::min(message.find('\n'), message.find("; the output ends with"))));
    if (!sentence.empty())
        sentence[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(sentence[0])));
    return sentence.ends_with('.') ? sentence : sentence + '.';
}

/// The first error is what the rest follows from. Without one the newest warning counts, but a spike before what the
/// doctor finds in its wake. A damaged checkpoint says nothing about the training, so it comes last.
const Alert* gravestOf(const std::vector<Alert>& alerts) {
    const Alert* gravest = nullptr;
    const auto weight = [](const Alert& alert) {
        return alert.code == stallCode              ? 5
               : alert.code == "damaged_checkpoint" ? 0
               : alert.severity == Severity::Error  ? 4
               : alert.code.ends_with("_spike")     ? 3
               : alert.code == suddenChangeCode     ? 2
                                                    : 1;
    };
    for (const Alert& alert : alerts)
        if (!gravest || weight(alert) > weight(*gravest) ||
            (weight(alert) == weight(*gravest) && weight(alert) < 4 && alert.step > gravest->step))
            gravest = &alert;
    return gravest;
}

} // namespace

Verdict verdictOn(const std::optional<RunStatus>& status, const std::vector<Alert>& alerts,
                  const std::vector<RunCheckpoint>& checkpoints, bool examined) {
    const bool failed = status && status->state == RunState::Failed;
    const Alert* alert = gravestOf(alerts);
    const bool spoilsTraining = alert && alert->code != stallCode && alert->code != "damaged_checkpoint";
    const std::string saved =
        examined && !checkpoints.empty()
            ? fmt::format("the doctor finds nothing wrong in {}", counted(std::ssize(checkpoints), "checkpoint"))
            : "";
    Verdict verdict;
    if (failed)
        verdict = {Soundness::Failing,
                   fmt::format("The run failed after step {}. {}", formatCount(status->step),
                               sentenceOf(spoilsTraining && alert->severity == Severity::Error ? alert->message
                                                                                               : status->message))};
    else if (alert)
        verdict = {alert->severity == Severity::Error && alert->code != "damaged_checkpoint" ? Soundness::Failing
                                                                                             : Soundness::Doubtful,
                   sentenceOf(alert->message)};
    else if (status && status->loss)
        verdict = {Soundness::Healthy, fmt::format("Healthy: the loss{} had no spike and no NaN up to step {}{}.",
                                                   status->watched ? " and the layers have" : " has",
                                                   formatCount(status->step), saved.empty() ? "" : ", and " + saved)};
    else if (!saved.empty())
        verdict = {Soundness::Healthy, fmt::format("Healthy: {}.", saved)};
    else
        verdict = {Soundness::Unchecked, !status ? "Not checked yet: the checkpoints' values have not been read."
                                                 : "Not checked yet: the run has recorded no loss."};
    // A failure has no part in a spike that the run has long come back from.
    const bool isCause = spoilsTraining && (!failed || alert->severity == Severity::Error);
    if (isCause)
        verdict.step = alert->step;
    for (const RunCheckpoint& checkpoint : checkpoints)
        if (checkpoint.damage.empty() && (failed || isCause) && (!isCause || checkpoint.step <= alert->lastCalmStep()))
            verdict.lastHealthy = checkpoint;
    return verdict;
}

} // namespace shardscope
