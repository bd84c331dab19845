#pragma once

// These panels are the parts of the run view that are not plots over the steps.

#include "engine/messages/runs.h"
#include "views/common/table.h"

#include <QTabWidget>

class QComboBox;
class QPlainTextEdit;

namespace shardscope {

class BarChart;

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

/// The log, the checkpoints, the ranks, the config beside those of compared runs, and the raw output.
class DetailTabs : public QTabWidget {
public:
    DetailTabs(const RunReport& report, std::function<void(const std::string& path)> openCheckpoint);
    void refresh(const std::vector<const RunReport*>& compared);

private:
    struct Setting {
        QString key;
        /// This run's value comes first, then those of the compared runs.
        QStringList values;
    };
    TableView* makeLogTable();
    TableView* makeRankTable();
    TableView* makeMemoryTable();
    void showSettings(const std::vector<const RunReport*>& compared);

    const RunReport& m_report;
    TableView* m_log;
    TableView* m_checkpoints;
    TableView* m_ranks;
    TableView* m_memory;
    QWidget* m_settingsPage = new QWidget;
    QPlainTextEdit* m_output;
    std::vector<Setting> m_settings;
    /// These remember what the tables show, so that an unchanged one keeps its scroll position.
    std::vector<Json> m_shownSettings;
    std::pair<std::size_t, double> m_shownLog;
    std::string m_shownOutput;
};

} // namespace shardscope
