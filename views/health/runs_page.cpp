#include "engine/messages/health.h"
#include "views/common/table.h"
#include "views/console/run_panels.h"
#include "views/health/health.h"
#include "views/inspector/parts.h"

namespace shardscope {
namespace {

class RunsPage : public Page {
public:
    explicit RunsPage(Workspace& workspace) : Page(workspace, "runs", tr("Runs")) {
        m_filter->setPlaceholderText(tr("Filter by name, state or key=value"));
        m_filter->setClearButtonEnabled(true);
        m_filter->setFixedWidth(280);
        m_card->addControls({m_filter, m_compare});
        setLayout(column({m_summary, {m_card, 1}}));
        rebuildTable();
        connect(m_filter, &QLineEdit::textChanged, this, [this] { listRows(); });
        connect(&m_poll, &QTimer::timeout, this, [this] {
            if (isVisible() && backend().alive() && !m_pending.active())
                ask();
        });
        m_poll.start(5000);
    }

    bool available() const override { return !selection().runs().empty(); }
    Table table() const override { return m_table->table(); }

protected:
    void refresh(Selection::Changes changes) override {
        if (!(changes & Selection::Runs))
            return;
        if (std::exchange(m_folder, selection().runs()) != m_folder) {
            m_ticked.clear();
            m_filter->clear();
            showRuns({});
        }
        ask();
    }

private:
    const RunRow& run(int row) const { return m_reply.runs[m_shown[row]]; }

    static QString valueText(const Json& value) {
        return value.isNull() ? QString() : value.isString() ? qt(value.string()) : jsonText(value);
    }

    static Cell stateOf(const RunRow& run) {
        const RunStatus& status = run.status;
        if (!run.error.empty())
            return {.text = tr("Unreadable: %1").arg(qt(run.error)), .tone = Tone::Bad};
        if (status.loss && !std::isfinite(*status.loss))
            return {.text = tr("Diverged"), .tone = Tone::Bad};
        const bool running = status.state == RunState::Running;
        return {.text = sentenceOf(running ? status.activity : nameOf(status.state)),
                .tone = status.state == RunState::Failed ? Tone::Bad
                        : status.activity == "stalled"   ? Tone::Warning
                                                         : Tone::Note};
    }

    void rebuildTable() {
        const auto figure = [this](std::optional<double> RunStatus::* member) {
            return [=, this](int row) {
                const std::optional<double> value = run(row).status.*member;
                return value ? Cell{numberText(*value), *value} : Cell();
            };
        };
        std::vector<Column> columns{
            {tr("Run"), 0, Column::Left,
             [this](int row) {
                 return Cell{.text = qt(run(row).name),
                             .ticked = std::ranges::count(m_ticked, run(row).status.path) > 0};
             },
             tr("Tick runs to overlay them, or double-click one to open it")},
            {tr("State"), 170, Column::Left, [this](int row) { return stateOf(run(row)); }},
            {tr("Step"), 90, Column::Right,
             [this](int row) { return run(row).error.empty() ? countCell(run(row).status.step) : Cell(); }},
            {tr("Loss"), 90, Column::Right, figure(&RunStatus::loss), tr("The loss of the last step")},
            {tr("Validation"), 100, Column::Right, figure(&RunStatus::valLoss),
             tr("The last loss on data that is not trained on")},
            {tr("Step time"), 96, Column::Right, [this](int row) {
                 const std::optional<double> seconds = run(row).status.secondsPerStep;
                 return seconds ? Cell{durationText(*seconds), *seconds} : Cell();
             }}};
        for (std::size_t key = 0; key < m_reply.keys.size(); ++key) {
            const QString name = qt(m_reply.keys[key]);
            const QString title = QString(name).remove("optimizer.params.");
            const bool isText =
                std::ranges::any_of(m_reply.runs, [&](const RunRow& each) { return each.values[key].isString(); });
            const int width = std::clamp(fontMetrics().horizontalAdvance(title) + 40,
                                         name == "command" ? 320
                                         : isText          ? 130
                                                           : 90,
                                         320);
            columns.push_back({title, width, isText ? Column::Left : Column::Right,
                               [this, key](int row) {
                                   const Json& value = run(row).values[key];
                                   return Cell{valueText(value),
                                               value.isNumber() ? QVariant(value.number()) : QVariant()};
                               },
                               toolTipText({name})});
        }
        delete m_table;
        m_table = new TableView("run_table", std::move(columns));
        m_table->onPicked = [this](int row) { tick(run(row)); };
        m_table->onOpened = [this](int row) { workspace().openRun(run(row).status.path); };
        m_card->body()->addWidget(m_table, 1);
        setFocusProxy(m_table);
    }

    void ask() {
        m_pending = {};
        if (available())
            m_pending = backend().send(
                RunsRequest{m_folder}, [this](RunsReply reply) { showRuns(std::move(reply)); },
                [this](const QString& message) { m_summary->showMessage(Tone::Bad, message); });
    }

    void showRuns(RunsReply reply) {
        const bool sameKeys = reply.keys == m_reply.keys;
        const bool sameRuns = std::ranges::equal(reply.runs, m_reply.runs, {}, &RunRow::name, &RunRow::name);
        if (!sameRuns || !sameKeys)
            m_table->setRowCount(0);
        m_reply = std::move(reply);
        if (!sameKeys)
            rebuildTable();
        m_card->setNote(qt(m_folder));
        // A table that is filled again loses its place and its selection.
        sameRuns&& sameKeys ? m_table->viewport()->update() : listRows();
        QStringList troubled;
        const RunRow* best = nullptr;
        for (const RunRow& each : m_reply.runs) {
            if (stateOf(each).tone != Tone::Note)
                troubled << qt(each.name);
            if (const std::optional<double> loss = each.status.valLoss;
                loss && std::isfinite(*loss) && (!best || loss < best->status.valLoss))
                best = &each;
        }
        const auto running = std::ranges::count_if(m_reply.runs, [](const RunRow& each) {
            return each.error.empty() && each.status.state == RunState::Running;
        });
        QString text =
            tr("%1, %2 of them running.")
                .arg(countedText(std::ssize(m_reply.runs), "run"), running == 0 ? tr("none") : countText(running));
        if (best)
            text +=
                tr(" The lowest validation loss is %1, in %2.").arg(numberText(*best->status.valLoss), qt(best->name));
        if (!troubled.isEmpty())
            text += tr(" In trouble: %1%2.")
                        .arg(troubled.mid(0, 4).join(", "),
                             troubled.size() > 4 ? tr(" and %1 more").arg(troubled.size() - 4) : QString());
        m_summary->showMessage(troubled.isEmpty() ? Tone::Note : Tone::Warning,
                               m_reply.runs.empty() ? tr("Reading…") : text);
        showTicked();
    }

    void listRows() {
        const QStringList words = m_filter->text().split(' ', Qt::SkipEmptyParts);
        m_shown.clear();
        for (std::size_t at = 0; at < m_reply.runs.size(); ++at) {
            const RunRow& each = m_reply.runs[at];
            QString text = qt(each.name) + ' ' + stateOf(each).text;
            for (std::size_t key = 0; key < m_reply.keys.size(); ++key)
                text += ' ' + qt(m_reply.keys[key]) + '=' + valueText(each.values[key]);
            // "lr=0.01" must not also find lr=0.015.
            text += ' ';
            if (std::ranges::all_of(words, [&](const QString& word) {
                    return text.contains(word.contains('=') && !word.endsWith('=') ? word + ' ' : word,
                                         Qt::CaseInsensitive);
                }))
                m_shown.push_back(at);
        }
        m_table->setPlaceholder(m_reply.runs.empty() ? QString() : tr("No run matches the filter"));
        m_table->setRowCount(m_shown.size());
    }

    void tick(const RunRow& run) {
        if (std::erase(m_ticked, run.status.path) == 0 && run.error.empty())
            m_ticked.push_back(run.status.path);
        m_table->viewport()->update();
        showTicked();
    }

    void showTicked() {
        const bool tooMany = m_ticked.size() > mostComparedRuns + 1;
        m_compare->setEnabled(!m_ticked.empty() && !tooMany);
        m_compare->setText(tooMany                ? tr("Tick at Most %1").arg(mostComparedRuns + 1)
                           : m_ticked.empty()     ? tr("Tick Runs to Overlay")
                           : m_ticked.size() == 1 ? tr("Open")
                                                  : tr("Overlay %1 Runs").arg(m_ticked.size()));
    }

    void compare() {
        workspace().openRun(m_ticked.front());
        selection().setComparedRuns({m_ticked.begin() + 1, m_ticked.end()});
    }

    std::string m_folder;
    RunsReply m_reply;
    std::vector<std::size_t> m_shown;
    std::vector<std::string> m_ticked;
    Pending m_pending;
    QTimer m_poll;
    Banner* m_summary = named("runs_summary", new Banner);
    QLineEdit* m_filter = named("run_filter", new QLineEdit);
    QPushButton* m_compare = named("overlay", makeButton({}, [this] { compare(); }, "primary"));
    Card* m_card = new Card(tr("Runs"));
    TableView* m_table = nullptr;
};

} // namespace

Page* makeRunsPage(Workspace& workspace) {
    return new RunsPage(workspace);
}

} // namespace shardscope
