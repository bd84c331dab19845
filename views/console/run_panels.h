#pragma once

// These panels are the parts of the run view that are not plots over the steps.

#include "engine/messages/runs.h"
#include "views/common/backend.h"
#include "views/common/table.h"
#include "views/common/widgets.h"

#include <QProgressBar>
#include <QSpinBox>
#include <QTabWidget>

class QPlainTextEdit;

namespace shardscope {

class BarChart;
class LayersPanel;
class OutputPanel;

/// Starts a message of the engine's with a capital.
QString sentenceOf(std::string_view text);

/// Where each rank's time and memory go, and how the experts share the tokens.
class LoadPanel : public QWidget {
public:
    /// `report` outlives it; call refresh() when that changes.
    explicit LoadPanel(const RunReport& report);
    void refresh();

private:
    void showTime();
    void showMemory();
    void showExperts();

    const RunReport& m_report;
    BarChart* m_time;
    BarChart* m_memory;
    BarChart* m_experts;
    QComboBox* m_phase;
    Card* m_expertCard;
};

/// The log, the alerts, the layers, the checkpoints, the ranks, the config beside those of compared runs, and the raw
/// output.
class DetailTabs : public QTabWidget {
public:
    DetailTabs(Backend& backend, const RunReport& report, std::function<void(const std::string& path)> openCheckpoint);
    void refresh(const std::vector<const RunReport*>& compared);
    /// Goes to the alert's layer or stack, or else to the list of alerts.
    void showAlert(const Alert& alert);
    void showOutput();
    /// Tells whether a tab is of little use with the few lines that it has at first.
    bool isTall(int tab) const;

private:
    struct Setting {
        QString key;
        /// This run's value comes first, then those of the compared runs.
        QStringList values;
    };
    TableView* makeLogTable();
    TableView* makeAlertTable();
    TableView* makeRankTable();
    void showStack();
    TableView* makeMemoryTable();
    void showSettings(const std::vector<const RunReport*>& compared);

    const RunReport& m_report;
    TableView* m_log;
    TableView* m_alerts;
    LayersPanel* m_layers;
    TableView* m_checkpoints;
    TableView* m_ranks;
    TableView* m_memory;
    QWidget* m_settingsPage = new QWidget;
    QPlainTextEdit* m_stack;
    QWidget* m_rankPage;
    OutputPanel* m_output;
    std::vector<Setting> m_settings;
    /// These remember what the tables show, so that an unchanged one keeps its scroll position.
    std::vector<Json> m_shownSettings;
    std::pair<std::size_t, double> m_shownLog;
    std::string m_shownRun;
};

/// A figure under a caption.
class Figure : public QWidget {
public:
    Figure(const QString& name, const QString& caption);
    /// An empty value is shown as a dash.
    void setValue(const QString& value) { m_value->setText(value.isEmpty() ? "–" : value); }
    void setCaption(const QString& caption);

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
    template <class Request>
    void send(const Request& request);

    Backend& m_backend;
    std::function<void()> m_onChanged;
    RunStatus m_status;
    RunSpec m_resume;
    Pending m_pending;

    QLabel* m_name = new ElidedLabel("title");
    QLabel* m_description = new ElidedLabel("muted");
    QLabel* m_icon = new QLabel;
    QLabel* m_state = named("state", makeLabel({}, "heading"));
    Figure* m_step = new Figure("step", tr("Step"));
    Figure* m_loss = new Figure("loss_figure", tr("Loss"));
    Figure* m_validation = new Figure("validation_figure", tr("Validation"));
    Figure* m_stepTime = new Figure("step_time", tr("Step time"));
    Figure* m_left = new Figure("time_left", tr("Time left"));
    Figure* m_sent = new Figure("sent", tr("Sent by a rank"));
    QProgressBar* m_progress = new QProgressBar;
    QPushButton* m_save = named("save", makeButton(tr("Save Now"), [this] { steer(RunRequest::Save); }));
    QPushButton* m_stop = named("stop", makeButton(tr("Save and Stop"), [this] { steer(RunRequest::Stop); }));
    QPushButton* m_kill = named("kill", makeButton(tr("Kill…"), [this] { steer(RunRequest::Kill); }));
    QPushButton* m_resumeButton = named("resume", makeButton(tr("Resume"), [this] { resume(); }, "primary"));
    QSpinBox* m_ranks = named("resume_ranks", new QSpinBox);
    Banner* m_verdict = named("run_verdict", new Banner);
    Banner* m_refusal = named("run_refusal", new Banner(true));
};

} // namespace shardscope
