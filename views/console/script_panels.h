#pragma once

// These tabs of the run view ask for what they show themselves, and only while they are in front.

#include "engine/messages/runs.h"
#include "views/common/backend.h"
#include "views/common/table.h"

class QPlainTextEdit;
class QSlider;
class QSpinBox;

namespace shardscope {

/// The norms and moments of each layer, at any sampled step.
class LayersPanel : public QWidget {
public:
    /// `report` outlives it; call refresh() when that changes.
    LayersPanel(Backend& backend, const RunReport& report);
    void refresh();
    /// Goes to the first sample from that step on, and selects the layer.
    void showStep(Index step, const std::string& layer);

protected:
    void showEvent(QShowEvent*) override { refresh(); }

private:
    TableView* makeTable();
    void ask();
    void showReply(RunLayersReply reply);

    Backend& m_backend;
    const RunReport& m_report;
    std::string m_run;
    /// Without a step, the panel follows the newest sample.
    std::optional<Index> m_step;
    std::optional<Index> m_wantedFrom;
    std::string m_wantedLayer;
    RunLayersReply m_reply;
    Pending m_pending;
    /// These are the largest finite norms of weights, gradients and updates, which fill their bars.
    std::array<double, 3> m_largest{};
    TableView* m_table;
    QSlider* m_slider;
    QLabel* m_caption = named("layers_step", makeLabel({}, "muted"));
};

/// What the command has printed, or one of its ranks.
class OutputPanel : public QWidget {
public:
    OutputPanel(Backend& backend, const RunReport& report);
    void refresh();

protected:
    void showEvent(QShowEvent*) override { refresh(); }

private:
    void showText(const std::string& text);

    Backend& m_backend;
    const RunReport& m_report;
    Pending m_pending;
    std::string m_shown;
    QSpinBox* m_rank;
    QPlainTextEdit* m_text;
};

} // namespace shardscope
