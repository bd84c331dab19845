#pragma once

#include "views/common/workspace.h"
#include "views/inspector/parts.h"

class QProgressBar;

namespace shardscope {

/// One job: its progress and a way to stop it, then its outcome and a way to prove and open it.
class JobCard : public Card {
public:
    JobCard(Workspace& workspace, std::string id);

private:
    void follow();
    void prove();

    Workspace& m_workspace;
    std::string m_id;
    Conversion m_conversion;
    std::optional<JobState> m_state;
    QProgressBar* m_progress;
    QLabel* m_rate = makeLabel({}, "muted");
    Banner* m_outcome = named("outcome", new Banner);
    QPushButton *m_cancel, *m_prove, *m_open, *m_forget;
    Pending m_proving;
};

/// The button copies the text, and says so for a moment.
QPushButton* makeCopyButton(const QString& label, std::function<QString()> text);

} // namespace shardscope
