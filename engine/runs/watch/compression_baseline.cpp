#include "engine/runs/config/config_document.h"
#include "engine/runs/config/config_reader.h"
#include "engine/runs/watch/compression.h"
#include "engine/runs/watch/status.h"
#include "engine/support/text.h"

#include <cmath>

namespace shardscope {
namespace {

/// A difference of the losses below this share, or within twice its standard error, is not held against compression.
constexpr double notableLoss = 0.01;

/// A 1-bit optimizer that never reaches its `freeze_step` does the same arithmetic, and compresses nothing.
Json uncompressed(const Attempt& attempt) {
    const RunConfig config = checkConfig(attempt.config, attempt.ranks, attempt.device).config;
    Json document = attempt.config;
    if (config.optimizer.kind == OptimizerKind::ZeroOneAdam) {
        applyAssignment(document, "optimizer.type=OneBitAdam", "/");
        for (const char* key : {"var_freeze_step", "var_update_scaler", "local_step_scaler", "local_step_clipper"})
            applyAssignment(document, fmt::format("optimizer.params.{}=null", key), "/");
    }
    applyAssignment(document, fmt::format("optimizer.params.freeze_step={}", config.steps + 2), "/");
    return document;
}

struct LossGap {
    Index first = 0;
    Index last = 0;
    double ours = 0;
    double baseline = 0;
    double standardError = 0;
};

/// Both runs see the same batches, so their losses are compared step by step, over the last fifth of what both have.
std::optional<LossGap> gapBetween(const Series& ours, const Series& baseline, Index compressedFrom) {
    if (ours.empty() || baseline.empty())
        return std::nullopt;
    LossGap gap{.last = std::min(ours.steps().back(), baseline.steps().back())};
    gap.first = gap.last - (gap.last - compressedFrom) / 5;
    double count = 0;
    double squares = 0;
    for (auto step = std::ranges::lower_bound(ours.steps(), gap.first);
         gap.last > compressedFrom && step != ours.steps().end() && *step <= gap.last; ++step)
        if (const auto other = std::ranges::lower_bound(baseline.steps(), *step); *other == *step) {
            const double own = ours.values()[static_cast<std::size_t>(step - ours.steps().begin())];
            const double theirs = baseline.values()[static_cast<std::size_t>(other - baseline.steps().begin())];
            gap.ours += own;
            gap.baseline += theirs;
            squares += (own - theirs) * (own - theirs);
            ++count;
        }
    if (count == 0)
        return std::nullopt;
    gap.ours /= count;
    gap.baseline /= count;
    gap.standardError = std::sqrt(std::max(0.0, squares / count - std::pow(gap.ours - gap.baseline, 2)) / count);
    return gap;
}

void conclude(const LossGap& gap, CompressionReport& report) {
    const double excess = gap.ours - gap.baseline;
    const bool hurts = !(excess <= std::max(notableLoss * std::abs(gap.baseline), 2 * gap.standardError));
    if (report.verdict.soundness != Soundness::Failing)
        report.verdict.soundness = hurts ? Soundness::Doubtful : Soundness::Healthy;
    report.verdict.sentence.insert(
        0, fmt::format("Compression {}: the loss over steps {} to {} is {:.4g}, and {:.4g} without it. ",
                       hurts ? "hurts" : "has not hurt", gap.first, gap.last, gap.ours, gap.baseline));
    if (hurts)
        report.verdict.sentence +=
            fmt::format(" Freeze later{}.", report.worst.empty() ? ""
                                                                 : fmt::format(", or put {} in a group with non_freeze",
                                                                               report.worst.front().name));
}

} // namespace

void judgeCompression(const RunFolder& run, const StepWindow& window, CompressionReport& report, Task& task) {
    const Attempt attempt = run.lastAttempt();
    if (report.frozen && report.status && report.status->state == RunState::Failed) {
        report.verdict.soundness = Soundness::Failing;
        report.verdict.sentence = fmt::format("The run failed after step {}, and compression began at step {}.",
                                              report.status->step, report.freezeStep.value_or(0));
    }
    if (attempt.script) {
        report.verdict.sentence += " To see whether it hurts, compare with a run of the script that does not compress.";
        return;
    }
    const Json config = uncompressed(attempt);
    const std::string start = run.attempt(1).resume;
    // A folder of that name may hold something else, or the baseline of an earlier config.
    for (int number = 1; report.baseline.empty() && !report.baselineSpec; ++number) {
        const RunFolder other(run.path().string() + (number == 1 ? "-baseline" : fmt::format("-baseline-{}", number)));
        if (!fs::exists(other.path()))
            report.baselineSpec = RunSpec{.out = other.path(),
                                          .text = toText(config),
                                          .ranks = attempt.ranks,
                                          .device = attempt.device,
                                          .until = attempt.until,
                                          .resume = start.empty() ? std::nullopt : std::optional(start),
                                          .hostfile = attempt.hostfile,
                                          .slurm = attempt.slurm};
        else if (other.attemptCount() > 0 && other.lastAttempt().config == config && other.attempt(1).resume == start)
            report.baseline = other.path();
    }
    if (report.baseline.empty()) {
        report.verdict.sentence += " Whether it hurts is not known without a baseline.";
        return;
    }
    Series theirs;
    withHistory(report.baseline, task, [&](const RunHistory& history) { theirs = history.seriesOf("loss"); });
    report.curves.push_back(theirs.summarize("baseline_loss", window));
    std::optional<LossGap> gap;
    withHistory(run.path(), task, [&](const RunHistory& history) {
        gap = gapBetween(history.seriesOf("loss"), theirs, report.freezeStep.value_or(0));
    });
    if (gap)
        return conclude(*gap, report);
    const RunStatus status = briefStatusOf(RunFolder(report.baseline));
    report.verdict.sentence +=
        status.state == RunState::Failed
            ? " The baseline has failed."
            : fmt::format(" The baseline is at step {}, and both must pass step {} to be compared.", status.step,
                          report.freezeStep.value_or(0));
}

} // namespace shardscope
