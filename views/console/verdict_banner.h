#pragma once

#include "engine/messages/runs.h"
#include "views/common/widgets.h"
#include "views/common/workspace.h"

namespace shardscope {

Tone toneOf(Soundness soundness);

/// Only a run that we have started can be started again.
bool canResume(const RunStatus& status);
/// Returns the text of a button that resumes from the checkpoint.
QString resumeText(const RunCheckpoint& checkpoint);

/// One sentence on a run, with what to do next.
class VerdictBanner : public Banner {
public:
    explicit VerdictBanner(Workspace& workspace) : m_workspace(workspace) {}
    /// `first` comes before the offer of the last healthy checkpoint, unless its text is empty.
    void showVerdict(const Verdict& verdict, const std::optional<RunStatus>& status, const QString& first = {},
                     std::function<void()> onFirst = {});

private:
    Workspace& m_workspace;
};

} // namespace shardscope
