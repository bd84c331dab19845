#pragma once

#include "views/console/step_chart.h"

namespace shardscope {

/// The charts of one run or several, a page at a time, with the controls that choose and shape them.
class ScalarCharts : public QWidget {
public:
    /// `onWantsOther` is called when other scalars or steps must be asked for.
    ScalarCharts(StepAxis& axis, std::function<void()> onWantsOther);

    /// The first is the run that is open. The reports must last until the next call.
    void setRuns(std::vector<const RunReport*> runs);
    /// Fills in the steps and the scalars that are on screen, for the run whose last report is given.
    RunReportRequest requestFor(const std::string& path, const RunReport& last) const;
    /// Returns the open run's step at a place on the axis.
    Index stepAt(double place) const;
    /// The owner puts these above the charts.
    QLayout* controls() const { return m_controls; }

private:
    enum Measure { Steps, Tokens, Time };

    const Curve* totalOf(const RunReport& run) const;
    double placeOf(const RunReport& run, double step) const;
    void listGroups();
    std::vector<std::string> chosenCharts();
    void arrange(const std::vector<std::string>& wanted);
    std::vector<ChartLine> linesOf(const std::string& name) const;
    void placeAxis();
    void showCharts();
    void choose();

    StepAxis& m_axis;
    std::function<void()> m_onWantsOther;
    std::vector<const RunReport*> m_runs;
    std::vector<std::string> m_tags;
    std::vector<std::string> m_arranged;
    std::map<std::string, StepChart*> m_charts;
    int m_page = 0;

    QGridLayout* m_grid = new QGridLayout;
    QComboBox* m_group;
    QLineEdit* m_filter = named("scalar_filter", new QLineEdit);
    QLabel* m_count = named("scalar_count", makeLabel({}, "muted"));
    QPushButton* m_previous;
    QPushButton* m_next;
    QSlider* m_smoothing = named("smoothing", new QSlider(Qt::Horizontal));
    QCheckBox* m_log = named("log_scale", new QCheckBox(tr("Log scale")));
    QComboBox* m_measure;
    QLayout* m_controls;
};

} // namespace shardscope
