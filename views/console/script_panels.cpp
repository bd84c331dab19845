#include "views/console/script_panels.h"

#include "views/common/theme.h"
#include "views/inspector/parts.h"

#include <QPlainTextEdit>
#include <QScrollBar>
#include <QSlider>
#include <QSpinBox>

namespace shardscope {

LayersPanel::LayersPanel(Backend& backend, const RunReport& report)
    : m_backend(backend), m_report(report), m_table(makeTable()),
      m_slider(named("layers_slider", new QSlider(Qt::Horizontal))) {
    m_table->setPlaceholder(tr("No step has been sampled yet"));
    m_slider->setAccessibleName(tr("Sampled step"));
    m_slider->setFixedWidth(260);
    setLayout(column({row({m_slider, {m_caption, 1}}, 12), {m_table, 1}}, 2, 2));
    connect(m_slider, &QSlider::valueChanged, this, [this](int place) {
        m_step = place + 1 < std::ssize(m_reply.steps) ? std::optional(m_reply.steps[place]) : std::nullopt;
        ask();
    });
}

TableView* LayersPanel::makeTable() {
    const auto layer = [this](int row) -> const LayerSample& { return m_reply.layers[row]; };
    std::vector<Column> columns{
        {tr("Layer"), 0, Column::Left, [=](int row) { return Cell{qt(layer(row).layer), row}; }}};
    const auto add = [&](const QString& title, auto member, const double* largest, const QString& help) {
        const auto cell = [=](int row) { return numberCell(layer(row).*member, largest ? *largest : 0); };
        columns.push_back({title, 124, Column::Right, cell, help});
    };
    add(tr("Weight norm"), &LayerSample::weightNorm, &m_largest[0], tr("The Euclidean norm of the trained weights"));
    add(tr("Gradient norm"), &LayerSample::gradientNorm, &m_largest[1],
        tr("The gradient as the optimizer got it, after clipping"));
    add(tr("Update norm"), &LayerSample::updateNorm, &m_largest[2], tr("How far this step moved the weights"));
    add(tr("exp_avg from"), &LayerSample::expAvgMin, nullptr, tr("The least first moment"));
    add(tr("to"), &LayerSample::expAvgMax, nullptr, tr("The greatest first moment"));
    add(tr("exp_avg_sq from"), &LayerSample::expAvgSqMin, nullptr, tr("The least second moment"));
    add(tr("to"), &LayerSample::expAvgSqMax, nullptr, tr("The greatest second moment"));
    columns.push_back({tr("Not finite"), 100, Column::Right,
                       [=](int row) {
                           const LayerSample& own = layer(row);
                           const Index count = own.nonFiniteWeights + own.nonFiniteGradients + own.nonFiniteMoments;
                           Cell cell = countCell(count);
                           cell.tone = count > 0 ? std::optional(Tone::Bad) : std::nullopt;
                           return cell;
                       },
                       tr("NaN and infinite values among the weights, gradients and moments")});
    return new TableView("run_layers", std::move(columns));
}

void LayersPanel::refresh() {
    if (std::exchange(m_run, m_report.status.path) != m_run) {
        m_step.reset();
        m_pending = {};
        showReply({});
    }
    if (isVisible() && !m_pending.active())
        ask();
}

void LayersPanel::showStep(Index step, const std::string& layer) {
    m_wantedFrom = step;
    m_wantedLayer = layer;
    ask();
}

void LayersPanel::ask() {
    if (m_report.status.watched)
        m_pending = m_backend.send(
            RunLayersRequest{m_run, m_step}, [this](RunLayersReply reply) { showReply(std::move(reply)); },
            [this](const QString& message) { m_caption->setText(message); });
}

void LayersPanel::showReply(RunLayersReply reply) {
    if (const std::optional<Index> from = std::exchange(m_wantedFrom, std::nullopt)) {
        const auto next = std::ranges::lower_bound(reply.steps, *from);
        m_step = next != reply.steps.end() ? std::optional(*next) : std::nullopt;
        return ask();
    }
    // A table that is filled again forgets its selection.
    const bool same = reply.step == m_reply.step && reply.layers.size() == m_reply.layers.size();
    const std::optional<int> selected = m_table->currentRow();
    m_reply = std::move(reply);
    m_largest = {};
    for (const LayerSample& layer : m_reply.layers)
        for (std::size_t at = 0;
             const double norm : {layer.weightNorm, layer.gradientNorm, layer.updateNorm.value_or(0)}) {
            m_largest[at] = std::max(m_largest[at], std::isfinite(norm) ? norm : 0);
            ++at;
        }
    if (!same)
        m_table->setRowCount(m_reply.layers.size());
    if (const auto wanted = std::ranges::find(m_reply.layers, std::exchange(m_wantedLayer, {}), &LayerSample::layer);
        wanted != m_reply.layers.end())
        m_table->setCurrentRow(static_cast<int>(wanted - m_reply.layers.begin()));
    else if (!same && selected && *selected < std::ssize(m_reply.layers))
        m_table->setCurrentRow(selected);
    const QSignalBlocker quiet(m_slider);
    m_slider->setRange(0, std::max(0, static_cast<int>(m_reply.steps.size()) - 1));
    if (!m_slider->isSliderDown())
        m_slider->setValue(static_cast<int>(std::ranges::lower_bound(m_reply.steps, m_reply.step.value_or(0)) -
                                            m_reply.steps.begin()));
    m_slider->setEnabled(m_reply.steps.size() > 1);
    m_caption->setText(!m_reply.step
                           ? QString()
                           : tr("Step %1").arg(countText(*m_reply.step)) + (m_step ? "" : tr(", the newest sample")) +
                                 (m_reply.incomplete.empty()
                                      ? QString()
                                      : tr(". Left out, as the ranks' shards do not add up: %1")
                                            .arg(countedText(std::ssize(m_reply.incomplete), "layer"))));
}

OutputPanel::OutputPanel(Backend& backend, const RunReport& report)
    : m_backend(backend), m_report(report), m_rank(named("output_rank", new QSpinBox)),
      m_text(named("output", new QPlainTextEdit)) {
    m_text->setReadOnly(true);
    m_text->setFont(fixedFont());
    m_rank->setRange(-1, -1);
    m_rank->setPrefix(tr("rank "));
    m_rank->setSpecialValueText(tr("all ranks"));
    m_rank->setAccessibleName(tr("Rank"));
    setLayout(row({{m_text, 1}, column({m_rank, Stretch()})}, 6));
    connect(m_rank, &QSpinBox::valueChanged, this, [this] {
        m_pending = {};
        refresh();
    });
}

void OutputPanel::refresh() {
    const RunStatus& status = m_report.status;
    m_rank->setVisible(!status.command.empty());
    m_rank->setMaximum(status.command.empty() ? -1 : (status.ranks > 0 ? status.ranks : maxRanks) - 1);
    if (m_rank->value() < 0) {
        m_text->setPlaceholderText(status.script && status.command.empty()
                                       ? tr("The output goes to whatever has launched the script")
                                       : tr("Nothing has been printed"));
        showText(m_report.output);
    } else if (isVisible() && !m_pending.active()) {
        m_pending = m_backend.send(
            RunLogRequest{.run = status.path, .rank = m_rank->value(), .bytes = 64 << 10},
            [this](const RunLogReply& log) { showText(log.text); },
            [this](const QString& message) {
                m_text->setPlaceholderText(message);
                showText({});
            });
    }
}

void OutputPanel::showText(const std::string& text) {
    if (std::exchange(m_shown, text) == text)
        return;
    QScrollBar& bar = *m_text->verticalScrollBar();
    const int scrolled = bar.value();
    const bool atEnd = scrolled == bar.maximum();
    m_text->setPlainText(linesText(text));
    m_text->moveCursor(QTextCursor::End);
    if (!atEnd)
        bar.setValue(scrolled);
}

} // namespace shardscope
