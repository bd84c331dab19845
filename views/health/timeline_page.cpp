#include "engine/messages/health.h"
#include "views/common/theme.h"
#include "views/console/verdict_banner.h"
#include "views/health/health.h"
#include "views/inspector/parts.h"

#include <numeric>

namespace shardscope {
namespace {

constexpr double rankLabelWidth = 130;
constexpr double waitLabelWidth = 110;
constexpr double stepLabelHeight = 22;

QColor colourOfPhase(const TimelineReply& timeline, std::size_t phase) {
    const auto waiting =
        static_cast<std::size_t>(std::ranges::find(timeline.phases, "waiting") - timeline.phases.begin());
    return phase == waiting ? theme().subtle : theme().series(static_cast<int>(phase - (phase > waiting ? 1 : 0)));
}

/// A row for each rank. Each step starts where the slowest rank has finished the one before.
class RankTimelines : public QWidget {
public:
    explicit RankTimelines(const TimelineReply& timeline) : m_timeline(timeline) {
        setObjectName("rank_timelines");
        setAccessibleName(tr("Timeline of the ranks"));
        setMouseTracking(true);
    }

    void refresh(Index steps) {
        m_first = static_cast<std::size_t>(std::max<Index>(0, std::ssize(m_timeline.steps) - steps));
        m_starts = {0};
        for (std::size_t step = m_first; step < m_timeline.steps.size(); ++step) {
            double longest = 0;
            for (const RankTimeline& rank : m_timeline.ranks)
                longest = std::max(longest, std::reduce(rank.steps[step].begin(), rank.steps[step].end()));
            m_starts.push_back(m_starts.back() + longest);
        }
        setMinimumHeight(static_cast<int>(stepLabelHeight) + 18 * static_cast<int>(m_timeline.ranks.size()));
        update();
    }

protected:
    void paintEvent(QPaintEvent*) override {
        QPainter painter(this);
        if (m_timeline.ranks.empty() || !(m_starts.back() > 0))
            return drawPlaceholder(painter, rect(), tr("No step has been timed on all ranks"));
        painter.setFont(smallFont());
        const double bottom = stepLabelHeight + pitch() * static_cast<double>(m_timeline.ranks.size());
        for (std::size_t step = 0; step + 1 < m_starts.size(); ++step) {
            const QRectF label(xOf(m_starts[step]) + 4, 0, xOf(m_starts[step + 1]) - xOf(m_starts[step]) - 6,
                               stepLabelHeight);
            const QString number = countText(m_timeline.steps[m_first + step]);
            painter.setPen(theme().border);
            painter.drawLine(QLineF(label.left() - 4, 4, label.left() - 4, bottom));
            painter.setPen(theme().muted);
            for (const QString& text : {tr("step %1").arg(number), number})
                if (painter.fontMetrics().horizontalAdvance(text) <= label.width()) {
                    painter.drawText(label, Qt::AlignVCenter, text);
                    break;
                }
        }
        for (std::size_t row = 0; row < m_timeline.ranks.size(); ++row)
            drawRank(painter, row);
    }

    void mouseMoveEvent(QMouseEvent* event) override {
        const double row = std::floor((event->position().y() - stepLabelHeight) / pitch());
        const auto next =
            std::ranges::find_if(m_starts, [&](double start) { return xOf(start) > event->position().x(); });
        if (row < 0 || row >= static_cast<double>(m_timeline.ranks.size()) || next == m_starts.begin() ||
            next == m_starts.end())
            return showToolTip(this, {}, {});
        const RankTimeline& rank = m_timeline.ranks[static_cast<std::size_t>(row)];
        const std::size_t step = m_first + static_cast<std::size_t>(next - m_starts.begin() - 1);
        QStringList lines{tr("Rank %1, step %2").arg(rank.rank).arg(countText(m_timeline.steps[step]))};
        for (std::size_t phase = 0; phase < m_timeline.phases.size(); ++phase)
            lines << qt(m_timeline.phases[phase]) + ": " + durationText(rank.steps[step][phase]);
        lines << (m_timeline.lastRanks[step] == rank.rank
                      ? tr("The others waited for this rank.")
                      : tr("It waited for rank %1.").arg(m_timeline.lastRanks[step]));
        showToolTip(this, event->position(), lines);
    }

private:
    double pitch() const {
        return std::min(64.0, (height() - stepLabelHeight) /
                                  static_cast<double>(std::max<std::size_t>(1, m_timeline.ranks.size())));
    }
    double xOf(double seconds) const {
        return rankLabelWidth + (width() - rankLabelWidth - waitLabelWidth) * seconds / m_starts.back();
    }

    void drawRank(QPainter& painter, std::size_t row) const {
        const RankTimeline& rank = m_timeline.ranks[row];
        const QRectF band(0, stepLabelHeight + pitch() * (static_cast<double>(row) + 0.12), width(), pitch() * 0.76);
        const bool straggles = m_timeline.straggler == rank.rank;
        painter.setFont(smallFont(straggles));
        painter.setPen(straggles ? theme().bad : theme().text);
        painter.drawText(band, Qt::AlignVCenter, (straggles ? tr("rank %1, straggler") : tr("rank %1")).arg(rank.rank));
        painter.setFont(smallFont());
        painter.setPen(theme().muted);
        painter.drawText(band, Qt::AlignVCenter | Qt::AlignRight, tr("waits %1").arg(durationText(rank.waiting)));
        for (std::size_t step = 0; step + 1 < m_starts.size(); ++step) {
            double time = m_starts[step];
            for (std::size_t phase = 0; phase < m_timeline.phases.size(); ++phase) {
                const double left = xOf(time);
                time += rank.steps[m_first + step][phase];
                const QRectF bar(left, band.top(), xOf(time) - left, band.height());
                painter.fillRect(bar, colourOfPhase(m_timeline, phase));
                if (m_timeline.phases[phase] != "waiting")
                    continue;
                const QString whom = tr("for %1").arg(m_timeline.lastRanks[m_first + step]);
                hatch(painter, bar, theme().border);
                painter.setPen(theme().text);
                if (bar.width() > painter.fontMetrics().horizontalAdvance(whom) + 4)
                    painter.drawText(bar, Qt::AlignCenter, whom);
            }
        }
    }

    const TimelineReply& m_timeline;
    std::size_t m_first = 0;
    /// These are the seconds at which the shown steps start, and at which the last one ends.
    std::vector<double> m_starts{0};
};

class TimelinePage : public Page {
public:
    explicit TimelinePage(Workspace& workspace) : Page(workspace, "timeline", tr("Timeline")) {
        m_steps->setAccessibleName(tr("Steps to show"));
        m_steps->setCurrentIndex(1);
        m_card->addControls({m_paused, m_steps});
        setLayout(column({m_verdict, {m_card, 1}}));
        connect(&m_poll, &QTimer::timeout, this, [this] {
            if (isVisible() && backend().alive() && m_timeline.running && !m_paused->isChecked() && !m_pending.active())
                ask();
        });
        m_poll.start(1000);
    }

    bool available() const override { return !selection().run().empty(); }
    bool loaded() const override { return !m_pending.active(); }

    Table table() const override {
        Table table{{"rank", "step"}};
        for (const std::string& phase : m_timeline.phases)
            table[0] << qt(phase);
        for (const RankTimeline& rank : m_timeline.ranks)
            for (std::size_t step = 0; step < rank.steps.size(); ++step) {
                table << QStringList{QString::number(rank.rank), QString::number(m_timeline.steps[step])};
                for (const double seconds : rank.steps[step])
                    table.back() << numberText(seconds, 6);
            }
        return table;
    }

protected:
    void refresh(Selection::Changes changes) override {
        if (changes & Selection::Run)
            ask();
    }
    void showEvent(QShowEvent*) override { ask(); }
    void themeChanged() override { showTimeline(); }

private:
    void ask() {
        m_pending = {};
        if (available())
            m_pending = backend().send(
                TimelineRequest{selection().run()},
                [this](TimelineReply reply) {
                    m_timeline = std::move(reply);
                    showTimeline();
                },
                [this](const QString& message) { m_verdict->showMessage(Tone::Bad, message); });
    }

    void showTimeline() {
        m_verdict->showVerdict(m_timeline.verdict, std::nullopt);
        m_paused->setVisible(m_timeline.running);
        m_card->setNote(m_timeline.isInferred
                            ? tr("Waiting is inferred from when each rank has its batch and ends its forward pass.")
                            : tr("Each part is the sum over a step, in which the parts take turns."));
        std::vector<Legend::Key> keys;
        for (std::size_t phase = 0; phase < m_timeline.phases.size(); ++phase)
            keys.push_back({qt(m_timeline.phases[phase]), colourOfPhase(m_timeline, phase),
                            m_timeline.phases[phase] == "waiting" ? Qt::BDiagPattern : Qt::NoBrush});
        m_legend->setKeys(std::move(keys));
        m_view->refresh(std::array{3, 8, 24}[m_steps->currentIndex()]);
    }

    TimelineReply m_timeline;
    Pending m_pending;
    QTimer m_poll;
    VerdictBanner* m_verdict = named("timeline_verdict", new VerdictBanner(workspace()));
    RankTimelines* m_view = new RankTimelines(m_timeline);
    Legend* m_legend = new Legend;
    QCheckBox* m_paused = new QCheckBox(tr("Pause"));
    QComboBox* m_steps = makeChoice("timeline_steps", {tr("Last 3 steps"), tr("Last 8 steps"), tr("Last 24 steps")},
                                    [this](int) { showTimeline(); });
    Card* m_card = new Card(tr("Who waits for whom"), {m_legend, {makeScrolling(column({m_view})), 1}});
};

} // namespace

Page* makeTimelinePage(Workspace& workspace) {
    return new TimelinePage(workspace);
}

} // namespace shardscope
