#include "views/console/verdict_banner.h"
#include "views/health/health.h"
#include "views/inspector/parts.h"

namespace shardscope {
namespace {

class LeadBanner : public Banner {
public:
    explicit LeadBanner(Workspace& workspace) : m_workspace(workspace) {
        connect(&workspace.selection(), &Selection::changed, this, [this] { showLead(); });
    }

private:
    void showLead() {
        const Selection& selection = m_workspace.selection();
        const std::optional<Selection::Lead>& lead = selection.lead();
        if (!lead || !selection.hasCheckpoint() || !selection.checkpoint().edits.empty() ||
            !(selection.summary().path + '/').starts_with(lead->checkpoint + '/'))
            return hide();
        const std::optional<RunCheckpoint>& before = lead->before;
        const bool isAfter = !before || before->path != lead->checkpoint;
        const QString text = (isAfter ? tr("This is %1 in the first checkpoint from step %2 on.")
                                      : tr("This is %1 in the last checkpoint before step %2, as none came after."))
                                 .arg(qt(lead->layer), countText(lead->step));
        const bool fixes = before && isAfter;
        showMessage(Tone::Note,
                    text + (fixes
                                ? tr(" Fix takes the layer and its moments from step %1.").arg(countText(before->step))
                                : QString()),
                    fixes ? tr("Fix") : QString(), [this, lead = *lead] {
                        m_workspace.addEdits({editOfOption(EditKind::Take, lead.pattern)}, lead.before->path, "edit");
                    });
        if (before && lead->resumes)
            addSecondAction(resumeText(*before), [this, path = before->path] { m_workspace.resumeRun(path); });
    }

    Workspace& m_workspace;
};

} // namespace

QWidget* makeLeadBanner(Workspace& workspace) {
    return named("lead", new LeadBanner(workspace));
}

} // namespace shardscope
