#include "views/console/scalar_charts.h"

#include "engine/support/text.h"
#include "views/inspector/parts.h"

#include <set>

namespace shardscope {
namespace {

constexpr int gridColumns = 3;
constexpr Index chartsOnAPage = 12;

struct ChartKind {
    const char* curve;
    const char* title;
    StepChart::Unit unit = StepChart::Plain;
    bool fromZero = true;
    /// Such a chart is shown even before there is data.
    bool always = false;
};

constexpr std::array chartKinds{
    ChartKind{"loss", QT_TR_NOOP("Loss"), StepChart::Plain, false, true},
    ChartKind{"grad_norm", QT_TR_NOOP("Gradient norm")},
    ChartKind{"lr", QT_TR_NOOP("Learning rate"), StepChart::Plain, true, true},
    ChartKind{"tokens_per_second", QT_TR_NOOP("Tokens a second")},
    ChartKind{"samples_per_second", QT_TR_NOOP("Samples a second")},
    ChartKind{"bytes_per_step", QT_TR_NOOP("Sent in a step"), StepChart::Bytes},
    ChartKind{"loss_scale", QT_TR_NOOP("Loss scale")},
    ChartKind{"balancing_loss", QT_TR_NOOP("Balancing loss"), StepChart::Plain, false},
    ChartKind{"device_memory/0", QT_TR_NOOP("Device memory"), StepChart::Bytes},
    ChartKind{"host_memory", QT_TR_NOOP("Host memory of rank 0"), StepChart::Bytes},
};

/// As in TensorBoard, a scalar's group is what stands before its first slash.
QString groupOf(const std::string& tag) {
    return tag.find('/') == std::string::npos ? QObject::tr("Other") : qt(tag).section('/', 0, 0);
}

/// Goes on in a straight line beyond the ends.
double interpolate(const std::vector<double>& from, const std::vector<double>& to, double at) {
    const auto next = std::clamp<Index>(std::ranges::lower_bound(from, at) - from.begin(), 1, std::ssize(from) - 1);
    return std::lerp(to[next - 1], to[next], (at - from[next - 1]) / (from[next] - from[next - 1]));
}

/// The mean becomes a moving average that is not biased towards its start, and the values stay as the pale band.
void smooth(Curve& curve, double weight) {
    if (curve.low.empty())
        curve.low = curve.high = curve.mean;
    double sum = 0;
    double total = 0;
    for (double& value : curve.mean) {
        sum = weight * sum + value;
        total = weight * total + 1;
        value = sum / total;
    }
}

} // namespace

ScalarCharts::ScalarCharts(StepAxis& axis, std::function<void()> onWantsOther)
    : m_axis(axis), m_onWantsOther(std::move(onWantsOther)) {
    const auto fromFirstPage = [this] {
        m_page = 0;
        choose();
    };
    const auto turning = [this](const char* name, const QString& text, int pages) {
        return named(name, makeButton(
                               text,
                               [this, pages] {
                                   m_page += pages;
                                   choose();
                               },
                               "link"));
    };
    m_group = makeChoice("scalar_group", {}, [fromFirstPage](int) { fromFirstPage(); });
    m_group->setAccessibleName(tr("Group of scalars"));
    m_group->setFixedWidth(170);
    m_previous = turning("previous_scalars", tr("Previous"), -1);
    m_next = turning("next_scalars", tr("Next"), 1);
    m_measure = makeChoice("axis", {tr("By steps"), tr("By tokens"), tr("By time")}, [this](int) {
        m_axis.follow();
        choose();
    });
    m_measure->setAccessibleName(tr("Horizontal axis"));
    m_filter->setPlaceholderText(tr("Find a scalar"));
    m_filter->setClearButtonEnabled(true);
    m_filter->setFixedWidth(170);
    m_smoothing->setRange(0, 99);
    m_smoothing->setFixedWidth(90);
    m_smoothing->setAccessibleName(tr("Smoothing"));
    m_smoothing->setToolTip(tr("A moving average, with the values themselves pale behind it"));
    connect(m_filter, &QLineEdit::textChanged, this, fromFirstPage);
    connect(m_smoothing, &QSlider::valueChanged, this, [this] { showCharts(); });
    connect(m_log, &QCheckBox::toggled, this, [this] { showCharts(); });
    m_controls = row({m_group, m_filter, m_count, m_previous, m_next, Stretch(), makeFollowButton(axis),
                      makeLabel(tr("Smoothing"), "muted"), m_smoothing, m_log, m_measure});
    m_grid->setSpacing(8);
    m_grid->setContentsMargins({});
    setLayout(column({makeScrolling(m_grid)}));
}

const Curve* ScalarCharts::totalOf(const RunReport& run) const {
    const Curve& total = m_measure->currentIndex() == Tokens ? run.totals.tokens : run.totals.seconds;
    return m_measure->currentIndex() == Steps || total.steps.size() < 2 ? nullptr : &total;
}

double ScalarCharts::placeOf(const RunReport& run, double step) const {
    const Curve* total = totalOf(run);
    return total ? interpolate(total->steps, total->mean, step) : step;
}

Index ScalarCharts::stepAt(double place) const {
    const Curve* total = m_runs.empty() ? nullptr : totalOf(*m_runs.front());
    return std::llround(total ? interpolate(total->mean, total->steps, place) : place);
}

RunReportRequest ScalarCharts::requestFor(const std::string& path, const RunReport& last) const {
    RunReportRequest request{path, m_axis.window(window()->width() / 2), std::vector<std::string>()};
    for (std::optional<Index>* end : {&request.window.first, &request.window.last})
        if (const Curve* total = totalOf(last); total && *end)
            *end = std::llround(interpolate(total->mean, total->steps, static_cast<double>(**end)));
    for (const std::string& name : m_arranged)
        if (name.starts_with("tag/"))
            request.tags->push_back(name.substr(4));
    return request;
}

void ScalarCharts::setRuns(std::vector<const RunReport*> runs) {
    m_runs = std::move(runs);
    listGroups();
    // An axis that one of the runs lacks would hide that run.
    for (const auto& [measure, total] : {std::pair{Tokens, &RunTotals::tokens}, {Time, &RunTotals::seconds}}) {
        const bool known =
            std::ranges::all_of(m_runs, [&](const RunReport* run) { return (run->totals.*total).steps.size() > 1; });
        qobject_cast<QStandardItemModel*>(m_measure->model())->item(measure)->setEnabled(known);
        if (!known && m_measure->currentIndex() == measure) {
            m_measure->setCurrentIndex(Steps);
            m_axis.follow();
        }
    }
    const std::vector<std::string> before = m_arranged;
    showCharts();
    if (std::ranges::any_of(m_arranged, [&](const std::string& name) {
            return name.starts_with("tag/") && std::ranges::count(before, name) == 0;
        }))
        m_onWantsOther();
}

void ScalarCharts::listGroups() {
    std::set<std::string, decltype(&naturalLess)> all(naturalLess);
    for (const RunReport* run : m_runs)
        all.insert(run->tags.begin(), run->tags.end());
    if (std::ranges::equal(all, m_tags) && m_group->count() > 0)
        return;
    m_tags.assign(all.begin(), all.end());
    const QVariant chosen = m_group->currentData();
    m_group->clear();
    m_group->addItem(tr("All scalars"));
    QStringList groups;
    QHash<QString, int> counts;
    for (const std::string& tag : m_tags)
        if (++counts[groupOf(tag)] == 1)
            groups << groupOf(tag);
    for (const QString& group : groups)
        m_group->addItem(QString("%1 (%2)").arg(group).arg(counts[group]), group);
    m_group->setCurrentIndex(std::max(0, m_group->findData(chosen)));
    m_group->setVisible(groups.size() > 1);
}

std::vector<std::string> ScalarCharts::chosenCharts() {
    const QStringList words = m_filter->text().split(' ', Qt::SkipEmptyParts);
    const auto matches = [&](const QString& name) {
        return std::ranges::all_of(words,
                                   [&](const QString& word) { return name.contains(word, Qt::CaseInsensitive); });
    };
    const auto anyHas = [&](const char* curve) {
        return std::ranges::any_of(m_runs,
                                   [&](const RunReport* run) { return findCurve(run->curves, curve) != nullptr; });
    };
    std::vector<std::string> all;
    for (const ChartKind& kind : chartKinds)
        if (m_group->currentIndex() <= 0 && (kind.always || anyHas(kind.curve)) &&
            matches(tr(kind.title) + ' ' + kind.curve))
            all.emplace_back(kind.curve);
    // Tokens say more than samples.
    if (std::ranges::count(all, "tokens_per_second") > 0)
        std::erase(all, "samples_per_second");
    for (const std::string& tag : m_tags)
        if ((m_group->currentIndex() <= 0 || groupOf(tag) == m_group->currentData()) && matches(qt(tag)))
            all.push_back("tag/" + tag);
    const Index pages = ceilDiv(std::ssize(all), chartsOnAPage);
    m_page = static_cast<int>(std::clamp<Index>(m_page, 0, std::max<Index>(0, pages - 1)));
    const Index first = m_page * chartsOnAPage;
    const Index end = std::min(std::ssize(all), first + chartsOnAPage);
    m_count->setText(all.empty() ? tr("No scalar has that name")
                     : pages > 1 ? tr("%1 to %2 of %3").arg(first + 1).arg(end).arg(all.size())
                                 : QString());
    for (const auto& [button, leadsOn] : {std::pair{m_previous, m_page > 0}, {m_next, m_page + 1 < pages}}) {
        button->setVisible(pages > 1);
        button->setEnabled(leadsOn);
    }
    return {all.begin() + first, all.begin() + end};
}

void ScalarCharts::arrange(const std::vector<std::string>& wanted) {
    if (std::exchange(m_arranged, wanted) == wanted)
        return;
    std::erase_if(m_charts, [&](const auto& entry) {
        m_grid->removeWidget(entry.second);
        const bool unwanted = std::ranges::count(wanted, entry.first) == 0;
        if (unwanted)
            delete entry.second;
        return unwanted;
    });
    for (int line = 0; line < m_grid->rowCount(); ++line)
        m_grid->setRowStretch(line, 0);
    for (int cell = 0; const std::string& name : wanted) {
        StepChart*& chart = m_charts[name];
        if (const auto kind =
                std::ranges::find_if(chartKinds, [&](const ChartKind& each) { return each.curve == name; });
            !chart)
            chart = kind != chartKinds.end()
                        ? new StepChart(m_axis, qt(name), tr(kind->title), kind->unit, kind->fromZero)
                        : new StepChart(m_axis, qt(name), qt(name.substr(4)));
        const bool isLoss = name == "loss";
        chart->plot().showsCheckpoints = chart->plot().labelsMarks = isLoss;
        const int span = wanted.size() == 1 ? gridColumns : isLoss ? 2 : 1;
        m_grid->addWidget(chart, cell / gridColumns, cell % gridColumns, 1, span);
        m_grid->setRowStretch(cell / gridColumns, cell < gridColumns && wanted.front() == "loss" ? 3 : 2);
        cell += span;
    }
    for (int place = 0; place < gridColumns; ++place)
        m_grid->setColumnStretch(place, 1);
}

std::vector<ChartLine> ScalarCharts::linesOf(const std::string& name) const {
    std::vector<ChartLine> lines;
    const bool alone = m_runs.size() == 1;
    for (int colour = 0; const RunReport* run : m_runs) {
        const QString owner = leafText(run->status.path);
        const auto add = [&](std::string_view curve, ChartLine line) {
            const Curve* found = findCurve(run->curves, curve);
            if (!found)
                return;
            line.curve = *found;
            for (double& step : line.curve.steps)
                step = placeOf(*run, step);
            for (Index& step : line.curve.nonFinite)
                step = std::llround(placeOf(*run, static_cast<double>(step)));
            if (m_smoothing->value() > 0 && !line.dots)
                smooth(line.curve, m_smoothing->value() / 100.0);
            lines.push_back(std::move(line));
        };
        if (name == "loss") {
            add("loss", {.label = alone ? tr("training") : owner, .colour = colour});
            add("val_loss", {.label = alone ? tr("validation") : tr("%1, validation").arg(owner),
                             .colour = alone ? 1 : colour,
                             .style = alone ? Qt::SolidLine : Qt::DashLine,
                             .dots = true,
                             .inLegend = alone});
        } else if (name == "device_memory/0" && alone) {
            for (int rank = 0; rank < std::min(run->status.ranks, 8); ++rank)
                add(fmt::format("device_memory/{}", rank), {.label = tr("rank %1").arg(rank), .colour = rank});
        } else {
            add(name, {.label = alone ? QString() : owner, .colour = colour, .inLegend = false});
        }
        ++colour;
    }
    return lines;
}

void ScalarCharts::placeAxis() {
    const RunReport& open = *m_runs.front();
    const auto mark = [&](StepMark::Kind kind, Index step, const std::string& path = {}) {
        m_axis.marks.push_back({kind, std::llround(placeOf(open, static_cast<double>(step))), path});
    };
    m_axis.isTime = m_measure->currentIndex() == Time;
    m_axis.unit = m_measure->currentIndex() == Tokens ? tr("token")
                  : open.status.countsSamples         ? tr("sample")
                                                      : tr("step");
    m_axis.marks.clear();
    for (const RunCheckpoint& saved : open.checkpoints)
        mark(saved.damage.empty() ? StepMark::Checkpoint : StepMark::Damaged, saved.step, saved.path);
    for (const Alert& alert : open.status.alerts)
        if (alert.code != stallCode)
            mark(StepMark::Alert, alert.step);
    for (const Index step : open.resumes)
        mark(StepMark::Resume, step);
    if (open.freezeStep)
        mark(StepMark::Freeze, *open.freezeStep);
    double last = 0;
    for (const RunReport* run : m_runs)
        last = std::max(last, placeOf(*run, static_cast<double>(run->status.step)));
    m_axis.setExtent(0, std::llround(std::ceil(last)));
}

void ScalarCharts::showCharts() {
    if (m_runs.empty())
        return;
    placeAxis();
    arrange(chosenCharts());
    const RunStatus& status = m_runs.front()->status;
    const QString placeholder = status.script && !status.watched
                                    ? tr("Curves come once the script calls shardscope.watch")
                                : status.state == RunState::Running ? tr("Waiting for the first step")
                                                                    : tr("Nothing was recorded");
    for (const auto& [name, chart] : m_charts) {
        chart->setLogScale(m_log->isChecked());
        chart->setLines(linesOf(name), name.starts_with("tag/") ? tr("Reading…") : placeholder);
    }
}

void ScalarCharts::choose() {
    showCharts();
    m_onWantsOther();
}

} // namespace shardscope
