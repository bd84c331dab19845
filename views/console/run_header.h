#pragma once

#include "engine/messages/runs.h"
#include "views/common/backend.h"
#include "views/common/widgets.h"

class QProgressBar;
class QSpinBox;

namespace shardscope {

/// A figure under a caption.
class Figure : public QWidget {
public:
    Figure(const QString& name, const QString& caption);
    /// An empty value is shown as a dash.
    void setValue(const QString& value);
    void setCaption(const QString& caption) { m_caption->setText(caption); }

private:
    QLabel* m_caption;
    QLabel* m_value;
};

/// A run's name, state and figures, with the buttons that steer it.
class RunHeader : public QFrame {
public:
    /// `onChanged` is called when a button has had its effect.
    RunHeader(Backend& backend, std::function<void()> onChanged);
    void setReport(const RunReport& report);

private:
    void showState();
    void steer(RunRequest action);
    void resume();
    void showRefusal(const QString& message);

    Backend& m_backend;
    std::function<void()> m_onChanged;
    RunStatus m_status;
    RunSpec m_resume;
    Pending m_pending;

    QLabel* m_name = new ElidedLabel("title");
    QLabel* m_description = new ElidedLabel("muted");
    QLabel* m_icon = new QLabel;
    QLabel* m_state = makeLabel({}, "heading");
    Figure* m_step = new Figure("step", tr("Step"));
    Figure* m_loss = new Figure("loss_figure", tr("Loss"));
    Figure* m_validation = new Figure("validation_figure", tr("Validation"));
    Figure* m_stepTime = new Figure("step_time", tr("Step time"));
    Figure* m_left = new Figure("time_left", tr("Time left"));
    Figure* m_sent = new Figure("sent", tr("Sent by a rank"));
    QProgressBar* m_progress;
    QPushButton* m_save;
    QPushButton* m_stop;
    QPushButton* m_kill;
    QPushButton* m_resumeButton;
    QSpinBox* m_ranks;
    Banner* m_verdict = new Banner;
    Banner* m_refusal = new Banner(true);
};

} // namespace shardscope
