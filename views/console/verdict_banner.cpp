#include "views/console/verdict_banner.h"

namespace shardscope {

Tone toneOf(Soundness soundness) {
    return std::array{Tone::Note, Tone::Good, Tone::Warning, Tone::Bad}[static_cast<std::size_t>(soundness)];
}

bool canResume(const RunStatus& status) {
    return !status.foreign && !(status.script && status.command.empty());
}

QString resumeText(const RunCheckpoint& checkpoint) {
    return QObject::tr("Resume From Step %1").arg(countText(checkpoint.step));
}

void VerdictBanner::showVerdict(const Verdict& verdict, const std::optional<RunStatus>& status, const QString& first,
                                std::function<void()> onFirst) {
    QString text = qt(verdict.sentence);
    const std::optional<RunCheckpoint>& good = verdict.lastHealthy;
    if (good)
        text += tr(" The last healthy checkpoint is of step %1.").arg(countText(good->step));
    showMessage(toneOf(verdict.soundness), text, first, std::move(onFirst));
    if (good && status && canResume(*status))
        addSecondAction(resumeText(*good), [this, path = good->path] { m_workspace.resumeRun(path); });
    else if (good)
        addSecondAction(tr("Open That Checkpoint"),
                        [this, path = good->path] { m_workspace.openCheckpoint({.path = path}, "shards"); });
}

} // namespace shardscope
