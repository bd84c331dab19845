#include "views/console/run_panels.h"

#include "views/common/theme.h"
#include "views/console/bar_chart.h"
#include "views/console/script_panels.h"
#include "views/inspector/parts.h"

#include <QComboBox>
#include <QDateTime>
#include <QPlainTextEdit>
#include <QScrollBar>

#include <numeric>

namespace shardscope {
namespace {

constexpr std::array phases{"", "forward", "backward", "step"};

} // namespace

LoadPanel::LoadPanel(const RunReport& report)
    : m_report(report), m_time(new BarChart("time_split", durationText)), m_memory(new BarChart("memory", bytesLabel)),
      m_experts(new BarChart("experts", [](double tokens) { return countedText(std::llround(tokens), "token"); })),
      m_phase(
          makeChoice("phase", {tr("Peak"), tr("Forward"), tr("Backward"), tr("Step")}, [this](int) { showMemory(); })),
      m_expertCard(new Card(tr("Expert load"), {{m_experts, 1}})) {
    auto* time = new Card(tr("Time of a step"), {{m_time, 1}});
    time->setNote(tr("mean of the last 50"));
    auto* memory = new Card(tr("Memory"), {{m_memory, 1}});
    memory->addControls({m_phase});
    setLayout(column({{time, 1}, {memory, 1}, {m_expertCard, 1}}));
}

void LoadPanel::refresh() {
    showTime();
    showMemory();
    showExperts();
}

void LoadPanel::showTime() {
    std::vector<BarChart::Row> rows;
    std::vector<RankUsage> ranks = m_report.ranks;
    if (m_report.status.script) {
        // Of many, those that take longest over their data hold up the rest.
        if (ranks.size() > 8)
            std::ranges::stable_sort(ranks, std::greater(), &RankUsage::data);
        for (const RankUsage& rank : ranks)
            if (rank.forward > 0)
                rows.push_back(
                    {tr("rank %1").arg(rank.rank), {rank.data, rank.forward, rank.backward, rank.optimizer}});
        return m_time->setRows({tr("data"), tr("forward"), tr("backward"), tr("step")}, std::move(rows),
                               m_report.status.step > 0 ? tr("The script does not call its model as a whole")
                                                        : tr("No step yet"));
    }
    // Of many, those that compute longest hold up the rest.
    if (ranks.size() > 8)
        std::ranges::stable_sort(ranks, std::greater(), &RankUsage::compute);
    for (const RankUsage& rank : ranks)
        if (rank.compute > 0)
            rows.push_back({tr("rank %1").arg(rank.rank), {rank.compute, rank.communication, rank.waiting}});
    m_time->setRows({tr("compute"), tr("communication"), tr("waiting")}, std::move(rows), tr("No step yet"));
}

void LoadPanel::showMemory() {
    const std::string_view phase = phases[static_cast<std::size_t>(m_phase->currentIndex())];
    std::vector<BarChart::Row> rows;
    if (m_report.prediction && m_report.prediction->parameters > 0)
        rows.push_back(
            {.label = tr("predicted"), .values = memoryValues(m_report.prediction->memory, phase), .pale = true});
    for (const RankUsage& rank : m_report.ranks)
        if (rank.memory)
            rows.push_back({tr("rank %1").arg(rank.rank), memoryValues(*rank.memory, phase)});
    // A script's buffers and activations are not measured.
    m_phase->setVisible(!m_report.status.script);
    const qsizetype parts = m_report.status.script ? 3 : memoryParts().size();
    for (BarChart::Row& each : rows)
        each.values.resize(static_cast<std::size_t>(parts));
    m_memory->setRows(memoryParts().first(parts), std::move(rows), tr("No step yet"));
}

void LoadPanel::showExperts() {
    m_expertCard->setVisible(m_report.experts.has_value());
    if (!m_report.experts)
        return;
    QStringList experts;
    std::vector<BarChart::Row> rows;
    for (const std::vector<Index>& tokens : m_report.experts->tokens) {
        const std::vector<double> values(tokens.begin(), tokens.end());
        const double mean = std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
        rows.push_back({tr("mixture %1").arg(rows.size()), values,
                        mean > 0 ? tr("%1× mean").arg(std::ranges::max(values) / mean, 0, 'f', 2) : QString()});
        while (experts.size() < std::ssize(tokens))
            experts << tr("expert %1").arg(experts.size());
    }
    m_expertCard->setNote(tr("step %1, and the busiest").arg(countText(m_report.experts->step)));
    m_experts->setRows(experts, std::move(rows));
}

DetailTabs::DetailTabs(Backend& backend, const RunReport& report,
                       std::function<void(const std::string&)> openCheckpoint)
    : m_report(report), m_log(makeLogTable()), m_alerts(makeAlertTable()), m_layers(new LayersPanel(backend, report)),
      m_ranks(makeRankTable()), m_memory(makeMemoryTable()), m_stack(named("stack", new QPlainTextEdit)),
      m_rankPage(makePanel(row({{m_ranks, 1}, {m_stack, 1}}))), m_output(new OutputPanel(backend, report)) {
    const auto saved = [this](int row) -> const RunCheckpoint& { return m_report.checkpoints[row]; };
    m_checkpoints = new TableView(
        "run_checkpoints", {{tr("Step"), 90, Column::Right, [=](int row) { return countCell(saved(row).step); }},
                            {tr("Folder"), 520, Column::Left, [=](int row) { return Cell{qt(saved(row).path)}; }},
                            {tr("State"), 0, Column::Left, [=](int row) {
                                 const bool whole = saved(row).damage.empty();
                                 return Cell{.text = whole ? tr("saved; values not checked") : qt(saved(row).damage),
                                             .tone = whole ? Tone::Note : Tone::Bad};
                             }}});
    m_checkpoints->setPlaceholder(tr("Nothing is saved yet"));
    m_checkpoints->onOpened = [=, open = std::move(openCheckpoint)](int row) { open(saved(row).path); };
    m_settingsPage->setLayout(column({}));
    m_stack->setReadOnly(true);
    m_stack->setFont(fixedFont());
    m_ranks->onPicked = [this](int) { showStack(); };
    m_alerts->setPlaceholder(tr("No alert has been raised"));
    m_alerts->onOpened = [this](int row) { showAlert(Alert(m_report.status.alerts[row])); };
    addTab(m_log, tr("Log"));
    addTab(m_alerts, tr("Alerts"));
    addTab(m_layers, tr("Layers"));
    addTab(m_checkpoints, tr("Checkpoints"));
    addTab(m_rankPage, tr("Ranks"));
    addTab(m_memory, tr("Memory by Phase"));
    addTab(m_settingsPage, tr("Config"));
    addTab(m_output, tr("Output"));
    tabBar()->setDrawBase(false);
}

TableView* DetailTabs::makeLogTable() {
    const auto line = [this](int row) -> const LogLine& { return m_report.log[row]; };
    const auto time = [=](int row) {
        const auto seconds = static_cast<qint64>(std::clamp(line(row).time, 0.0, 1e11));
        return Cell{QDateTime::fromSecsSinceEpoch(seconds).toString("MMM d HH:mm:ss"), line(row).time};
    };
    const auto message = [=](int row) {
        const Severity severity = line(row).severity;
        return Cell{.text = linesText(line(row).message).simplified(),
                    .tone = severity == Severity::Note ? std::nullopt : std::optional(toneOf(severity))};
    };
    return new TableView("run_log",
                         {{tr("Time"), 130, Column::Left, time},
                          {tr("Step"), 80, Column::Right, [=](int row) { return countCell(line(row).step); }},
                          {tr("Rank"), 60, Column::Right, [=](int row) { return countCell(line(row).rank); }},
                          {tr("Message"), 0, Column::Left, message}});
}

TableView* DetailTabs::makeAlertTable() {
    const auto alert = [this](int row) -> const Alert& { return m_report.status.alerts[row]; };
    const auto message = [=](int row) {
        return Cell{.text = sentenceOf(alert(row).message) + ". " + qt(alert(row).advice),
                    .tone = toneOf(alert(row).severity)};
    };
    return new TableView("run_alerts",
                         {{tr("Step"), 80, Column::Right, [=](int row) { return countCell(alert(row).step); }},
                          {tr("Layer"), 200, Column::Left, [=](int row) { return Cell{qt(alert(row).layer)}; }},
                          {tr("Alert"), 0, Column::Left, message}});
}

void DetailTabs::showAlert(const Alert& alert) {
    const bool hasStack = alert.code == stallCode;
    setCurrentWidget(hasStack ? m_rankPage : alert.layer.empty() ? static_cast<QWidget*>(m_alerts) : m_layers);
    if (!alert.layer.empty())
        m_layers->showStep(alert.step, alert.layer);
    if (hasStack) {
        m_ranks->setCurrentRow(alert.rank.value_or(0));
        showStack();
    }
}

void DetailTabs::showOutput() {
    setCurrentWidget(m_output);
}

bool DetailTabs::isTall(int tab) const {
    return widget(tab) == m_layers || widget(tab) == m_output || (widget(tab) == m_rankPage && !m_stack->isHidden());
}

void DetailTabs::showStack() {
    const std::vector<RankStatus>& ranks = m_report.status.rankStatus;
    const auto blamed = std::ranges::find_if(ranks, &RankStatus::blamed);
    const Index rank = m_ranks->currentRow().value_or(blamed == ranks.end() ? 0 : blamed->rank);
    const std::string stack = rank < std::ssize(ranks) ? ranks[rank].stack : "";
    const QString text = linesText(stack).chopped(stack.empty() ? 0 : 1);
    m_stack->setHidden(stack.empty());
    if (m_stack->toPlainText() != text) {
        m_stack->setPlainText(text);
        m_stack->moveCursor(QTextCursor::End);
    }
}

TableView* DetailTabs::makeRankTable() {
    const auto rank = [this](int row) -> const RankStatus& { return m_report.status.rankStatus[row]; };
    const auto phase = [=](int row) {
        return Cell{.text = rank(row).phase.empty() ? tr("not started") : qt(rank(row).phase),
                    .tone = rank(row).blamed ? std::optional(Tone::Bad) : std::nullopt};
    };
    const auto collective = [=](int row) {
        const QString form = rank(row).inCollective ? tr("in %1 (no. %2)") : tr("after %1 (no. %2)");
        if (rank(row).collective.empty() && rank(row).collectives > 0)
            return Cell{tr("no. %1").arg(countText(rank(row).collectives))};
        return rank(row).collectives == 0 ? Cell()
                                          : Cell{form.arg(qt(rank(row).collective), countText(rank(row).collectives))};
    };
    const auto device = [this](int row) {
        return row < std::ssize(m_report.ranks) ? Cell{qt(m_report.ranks[row].device)} : Cell();
    };
    return new TableView("run_ranks",
                         {{tr("Rank"), 60, Column::Right, [](int row) { return countCell(row); }},
                          {tr("Host"), 180, Column::Left, [=](int row) { return Cell{qt(rank(row).host)}; }},
                          {tr("Process"), 90, Column::Right,
                           [=](int row) { return Cell{QString::number(rank(row).pid), rank(row).pid}; }},
                          {tr("Device"), 220, Column::Left, device},
                          {tr("Step"), 90, Column::Right, [=](int row) { return countCell(rank(row).step); }},
                          {tr("Phase"), 130, Column::Left, phase},
                          {tr("Last collective"), 0, Column::Left, collective}});
}

TableView* DetailTabs::makeMemoryTable() {
    // The first row is the prediction.
    const auto memory = [this](int row) {
        if (row > 0)
            return m_report.ranks[row - 1].memory;
        const MemoryPrediction& predicted = m_report.prediction->memory;
        return std::optional(MemoryEvent{0, predicted.weights, predicted.gradients, predicted.optimizer,
                                         predicted.buffers, predicted.phases});
    };
    std::vector<Column> columns{{QString(), 110, Column::Left, [](int row) {
                                     return Cell{row == 0 ? tr("predicted") : tr("rank %1").arg(row - 1), row};
                                 }}};
    const auto add = [&](const QString& title, auto bytes) {
        columns.push_back({title, 110, Column::Right, [=](int row) {
                               const std::optional<MemoryEvent> event = memory(row);
                               return event ? bytesCell(std::invoke(bytes, *event)) : Cell();
                           }});
    };
    add(tr("Weights"), &MemoryEvent::weights);
    add(tr("Gradients"), &MemoryEvent::gradients);
    add(tr("Optimizer"), &MemoryEvent::optimizer);
    add(tr("Buffers"), &MemoryEvent::buffers);
    for (const char* phase : {"forward", "backward", "step", "save"})
        add(tr("Peak in %1").arg(phase), [phase](const MemoryEvent& event) { return peakOf(event.phases, phase); });
    add(tr("Device"), &MemoryEvent::device);
    add(tr("Process"),
        [](const MemoryEvent& event) { return event.resident > 0 ? std::optional(event.resident) : std::nullopt; });
    columns.push_back({QString(), 0, Column::Left, [](int) { return Cell(); }});
    return new TableView("run_memory", std::move(columns));
}

void DetailTabs::refresh(const std::vector<const RunReport*>& compared) {
    const std::pair log(m_report.log.size(), m_report.log.empty() ? 0 : m_report.log.back().time);
    if (std::exchange(m_shownLog, log) != log) {
        const bool atEnd = m_log->verticalScrollBar()->value() == m_log->verticalScrollBar()->maximum();
        m_log->setRowCount(m_report.log.size());
        if (atEnd)
            m_log->scrollToBottom();
    }
    for (const auto& [table, rows] : {std::pair{m_checkpoints, std::ssize(m_report.checkpoints)},
                                      {m_alerts, std::ssize(m_report.status.alerts)},
                                      {m_ranks, std::ssize(m_report.status.rankStatus)},
                                      {m_memory, m_report.prediction ? std::ssize(m_report.ranks) + 1 : 0}}) {
        if (table->model()->rowCount() != rows)
            table->setRowCount(rows);
        table->viewport()->update();
    }
    const RunStatus& status = m_report.status;
    for (int tab = indexOf(m_rankPage); tab < count(); ++tab)
        setTabVisible(tab, (!status.foreign || widget(tab) == m_settingsPage) &&
                               !(widget(tab) == m_memory && status.script) &&
                               !(widget(tab) == m_rankPage && status.script && !status.watched));
    setTabVisible(indexOf(m_layers), status.watched);
    setTabText(indexOf(m_alerts), status.alerts.empty() ? tr("Alerts") : tr("Alerts (%1)").arg(status.alerts.size()));
    // A command that is not watched has nothing else to show.
    if (status.script && !status.watched && std::exchange(m_shownRun, status.path) != status.path)
        setCurrentWidget(m_output);
    m_layers->refresh();
    m_output->refresh();
    showStack();
    showSettings(compared);
}

void DetailTabs::showSettings(const std::vector<const RunReport*>& compared) {
    std::vector<const RunReport*> runs{&m_report};
    runs.insert(runs.end(), compared.begin(), compared.end());
    std::vector<Json> shown;
    for (const RunReport* run : runs)
        shown.insert(shown.end(), {run->status.path, run->settings});
    if (std::exchange(m_shownSettings, shown) == shown || !m_report.settings.isObject())
        return;
    qDeleteAll(m_settingsPage->findChildren<QTreeView*>());
    m_settings.clear();
    QSet<QString> seen;
    for (const RunReport* owner : runs)
        for (const auto& [key, ignored] : owner->settings.object()) {
            Setting setting{qt(key)};
            for (const RunReport* run : runs)
                setting.values << (run->settings.find(key) ? qt(toText(run->settings[key])) : "–");
            const bool differs = setting.values.count(setting.values[0]) < setting.values.size();
            if (!seen.contains(setting.key) && (differs || compared.empty()))
                m_settings.push_back(setting);
            seen << setting.key;
        }
    std::vector<Column> columns{{tr("Key"), 320, Column::Left, [this](int row) { return Cell{m_settings[row].key}; }}};
    for (int run = 0; run < std::ssize(runs); ++run)
        columns.push_back({leafText(runs[run]->status.path), run + 1 < std::ssize(runs) ? 260 : 0, Column::Left,
                           [this, run](int row) { return Cell{m_settings[row].values[run]}; }});
    auto* table = new TableView("run_settings", std::move(columns));
    table->setPlaceholder(tr("The configs are the same"));
    table->setRowCount(m_settings.size());
    m_settingsPage->layout()->addWidget(table);
    setTabText(indexOf(m_settingsPage), compared.empty() ? tr("Config") : tr("Config Differences"));
    if (!compared.empty())
        setCurrentWidget(m_settingsPage);
}

} // namespace shardscope
