#include "engine/messages/health.h"
#include "views/common/table.h"
#include "views/common/theme.h"
#include "views/console/bar_chart.h"
#include "views/console/console.h"
#include "views/console/run_panels.h"
#include "views/console/step_chart.h"
#include "views/console/verdict_banner.h"
#include "views/inspector/parts.h"

#include <cmath>

namespace shardscope {
namespace {

/// An ErrorMap's cells, each from its own step or rank to the next, which need not be evenly spaced.
class Heatmap : public QCPLayerable {
public:
    Heatmap(Plot& plot, const ErrorMap& map) : QCPLayerable(&plot, "main"), m_plot(plot), m_map(map) {}

    /// Returns where a column starts on the horizontal axis. The one after the last gives the end.
    double edge(std::size_t column) const {
        const std::vector<Index>& at = m_map.columns;
        if (byRank)
            return static_cast<double>(column) - 0.5;
        if (column < at.size())
            return static_cast<double>(at[column]);
        return static_cast<double>(at.back() + (at.size() > 1 ? at.back() - at[at.size() - 2] : 1));
    }

    std::optional<std::pair<std::size_t, std::size_t>> cellAt(QPoint position) const {
        const double x = m_plot.xAxis->pixelToCoord(position.x());
        const double y = std::round(m_plot.yAxis->pixelToCoord(position.y()));
        if (y >= 0 && y < static_cast<double>(m_map.rows.size()))
            for (std::size_t column = 0; column < m_map.columns.size(); ++column)
                if (edge(column) <= x && x < edge(column + 1))
                    return std::pair(static_cast<std::size_t>(y), column);
        return std::nullopt;
    }

    float valueAt(std::size_t row, std::size_t column) const {
        return m_map.values[row * m_map.columns.size() + column];
    }

    bool byRank = false;
    QCPRange scale{0, 1};

protected:
    void applyDefaultAntialiasingHint(QCPPainter* painter) const override { painter->setAntialiasing(false); }
    QRect clipRect() const override { return m_plot.axisRect()->rect(); }

    void draw(QCPPainter* painter) override {
        const QRect area = clipRect();
        if (m_map.values.empty() || area.isEmpty())
            return;
        // A pixel that stands for several cells shows the greatest.
        const int lines = std::min(static_cast<int>(m_map.rows.size()), area.height());
        QImage image(area.width(), lines, QImage::Format_ARGB32);
        image.fill(Qt::transparent);
        std::vector<float> greatest(static_cast<std::size_t>(Index{lines} * area.width()), -1);
        for (std::size_t column = 0; column < m_map.columns.size(); ++column) {
            const auto pixel = [&](std::size_t at) {
                return static_cast<int>(
                    std::clamp<double>(m_plot.xAxis->coordToPixel(edge(at)) - area.left(), -1, area.width()));
            };
            const int end = std::min(area.width(), std::max(pixel(column) + 1, pixel(column + 1)));
            for (std::size_t row = 0; row < m_map.rows.size(); ++row) {
                const auto y = static_cast<int>(row * static_cast<std::size_t>(lines) / m_map.rows.size());
                const float value = std::isfinite(valueAt(row, column)) ? valueAt(row, column) : INFINITY;
                const QRgb colour =
                    std::isinf(value) ? theme().nan.rgb() : sequentialColour((value - scale.lower) / scale.size());
                for (int x = std::max(0, pixel(column)); x < end; ++x)
                    if (float& best = greatest[static_cast<std::size_t>(Index{y} * area.width() + x)]; value > best) {
                        best = value;
                        image.setPixel(x, y, colour);
                    }
            }
        }
        painter->drawImage(area, image);
    }

private:
    Plot& m_plot;
    const ErrorMap& m_map;
};

/// What all names share, such as "transformer.", says nothing on an axis.
qsizetype sharedPrefixOf(const std::vector<std::string>& names) {
    const QString prefix = names.size() < 2 ? QString() : qt(names[0]).section('.', 0, 0) + '.';
    const bool shared =
        std::ranges::all_of(names, [&](const std::string& name) { return qt(name).startsWith(prefix); });
    return shared ? prefix.size() : 0;
}

QString speedText(double bytesPerSecond) {
    const double bits = 8 * bytesPerSecond;
    return bits >= 999.5e6 ? numberText(bits / 1e9, 3) + " Gbit/s" : numberText(bits / 1e6, 3) + " Mbit/s";
}

class CompressionPage : public Page {
public:
    explicit CompressionPage(Workspace& workspace) : Page(workspace, "compression", tr("Compression")) {
        m_absence->setAlignment(Qt::AlignCenter);
        m_breakEven->setToolTip(
            tr("The bytes that a step saves, over the time that compressing adds to its computation"));
        QWidget* summary =
            makePanel(row({m_saved, m_perStep, m_breakEven, m_freeze, m_masked, {m_advice, 1}}, 26), "card");
        summary->layout()->setContentsMargins(16, 10, 12, 10);
        m_variance->plot().labelsMarks = m_loss->plot().labelsMarks = true;

        m_curves->setLayout(row({{m_loss, 1}, {m_bytes, 1}}));
        m_details->setLayout(row({{m_errors, 1}, {m_cosine, 1}, {m_variance, 1}}));
        m_curves->setMinimumHeight(190);
        QWidget* side = makePanel(column({{makeWorstCard(), 3}, {m_rankCard, 2}, {makeMaskCard(), 2}}));
        side->setFixedWidth(420);
        side->setMinimumHeight(300);
        m_content->setLayout(column(
            {m_verdict,
             {makeScrolling(column({summary, {m_curves, 2}, {row({{makeMapCard(), 1}, side}), 4}, {m_details, 2}})),
              1}}));
        setLayout(column({{m_content, 1}, {m_absence, 1}}));
        m_content->hide();

        connect(&m_poll, &QTimer::timeout, this, [this] {
            const bool live = m_report.status && (m_report.status->state == RunState::Running || ++m_polls % 4 == 0);
            if (isVisible() && live && !m_pending.active() && backend().alive())
                ask();
        });
        m_poll.start(800);
        connect(&m_axis, &StepAxis::moved, this, [this] { m_settle.start(); });
    }

    ~CompressionPage() override {
        // The children refer to the axes and the report, so they must be destroyed first.
        qDeleteAll(findChildren<QWidget*>(Qt::FindDirectChildrenOnly));
    }

    bool available() const override { return !selection().run().empty() || checkpointHasErrors(); }
    bool loaded() const override { return m_answered || !available(); }

    Table table() const override {
        const ErrorMap& map = m_report.map;
        Table table{{map.byTensor ? "tensor" : "layer"}};
        for (const Index column : map.columns)
            table[0] << QString(m_report.status ? "step %1" : "rank %1").arg(column);
        for (std::size_t row = 0; row < map.rows.size(); ++row) {
            table << QStringList{qt(map.rows[row])};
            for (std::size_t column = 0; column < map.columns.size(); ++column)
                table.back() << numberText(m_heatmap->valueAt(row, column), 6);
        }
        return table;
    }

protected:
    void refresh(Selection::Changes changes) override {
        if (!(changes & (Selection::Run | Selection::Checkpoint)))
            return;
        m_answered = false;
        m_byTensor.reset();
        m_rank->setValue(0);
        m_axis.follow();
        ask();
    }

private:
    bool checkpointHasErrors() const {
        return selection().hasCheckpoint() &&
               std::ranges::count(selection().summary().bytesByRole, "worker_error", &RoleBytes::role) > 0;
    }

    Heatmap* addHeatmap(Plot& plot) {
        plot.yAxis->setRangeReversed(true);
        plot.yAxis->grid()->setVisible(false);
        auto* heatmap = new Heatmap(plot, m_report.map);
        connect(&plot, &Plot::mouseMove, this, [=, this](QMouseEvent* event) { describeCell(*heatmap, event->pos()); });
        return heatmap;
    }

    QWidget* makeMapCard() {
        m_rows = makeChoice("map_rows", {tr("Layers"), tr("Tensors")}, [this](int choice) {
            m_byTensor = choice == 1;
            ask();
        });
        m_rank->setPrefix(tr("rank "));
        connect(m_rank, &QSpinBox::valueChanged, this, [this] { m_settle.start(); });
        m_rankHeatmap->byRank = true;
        m_mapCard->addControls({makeFollowButton(m_axis), m_rank, m_rows});
        return m_mapCard;
    }

    QWidget* makeWorstCard() {
        const auto at = [this](int row) -> const LayerError& { return m_report.worst[static_cast<std::size_t>(row)]; };
        m_worst = new TableView("worst_errors",
                                {{tr("Name"), 0, Column::Left, [=](int row) { return Cell{qt(at(row).name)}; }},
                                 {tr("Relative error"), 120, Column::Right,
                                  [=](int row) { return numberCell(at(row).error, at(0).error); }}});
        m_worst->setPlaceholder(tr("Errors appear once compression starts"));
        m_worst->onPicked = [=, this](int row) { openErrors(at(row).name); };
        auto* card = new Card(tr("Largest errors"), {{m_worst, 1}});
        card->setNote(tr("Click one to see its elements."));
        return card;
    }

    void openErrors(const std::string& layer) {
        const CheckpointRef checkpoint =
            m_report.status ? CheckpointRef{.path = m_report.status->checkpoint} : selection().checkpoint();
        if (checkpoint.path.empty())
            return emit workspace().failed(tr("The elements are in a checkpoint, and the run has saved none yet."));
        m_acting = backend().send(WorstElementRequest{checkpoint, {}, layer, "worker_error"},
                                  [this, checkpoint](const WorstElementReply& worst) {
                                      workspace().openElement(checkpoint, worst.tensor, worst.role, worst.element);
                                  });
    }

    void showVerdict() {
        if (const std::optional<RunSpec>& spec = m_report.baselineSpec)
            m_verdict->showVerdict(m_report.verdict, {}, tr("Launch a Baseline"), [this, spec = *spec] {
                if (!m_acting.active())
                    m_acting = backend().send(StartRunRequest{spec}, [this](const RunStatus&) { ask(); });
            });
        else
            m_verdict->showVerdict(m_report.verdict, {}, m_report.baseline.empty() ? QString() : tr("Overlay It"),
                                   [this] {
                                       selection().setComparedRuns({m_report.baseline});
                                       emit workspace().viewRequested("run");
                                   });
    }

    QWidget* makeMaskCard() {
        const auto tensor = [this](int row) -> const MaskedTensor& {
            return m_report.masked[static_cast<std::size_t>(row)];
        };
        const auto count = [=](int row) {
            const MaskedTensor& own = tensor(row);
            Cell cell = countCell(own.masked);
            cell.bar = static_cast<double>(own.masked) / static_cast<double>(std::max<Index>(1, own.elements));
            if (own.exposed > 0)
                cell = {.text = tr("%1 unmasked").arg(countText(own.exposed)),
                        .raw = qint64{own.exposed},
                        .tone = Tone::Warning};
            return cell;
        };
        m_maskTable = new TableView(
            "masked", {{tr("Tensor"), 0, Column::Left, [=](int row) { return Cell{qt(tensor(row).name)}; }},
                       {tr("Elements"), 120, Column::Right, count}});
        auto* card = new Card(tr("Masked"), {{m_maskTable, 1}});
        card->setNote(tr("their momentum is kept at zero"));
        return card;
    }

    void ask() {
        if (selection().run().empty() && !selection().hasCheckpoint())
            return;
        // A checkpoint that was opened from a run's marks is a moment of that run, which shows more.
        const CompressionRequest request{selection().run(), selection().checkpoint(), m_axis.window(width() / 3),
                                         m_rank->value(), m_byTensor};
        m_pending = backend().send(
            request, [this](CompressionReport report) { showReport(std::move(report)); },
            [this](const QString& message) {
                if (!backend().alive())
                    return;
                showReport({.absence = message.toStdString()});
                emit workspace().failed(message);
            });
    }

    void showReport(CompressionReport report) {
        m_answered = true;
        const bool sameRanking =
            std::ranges::equal(report.worst, m_report.worst, {}, &LayerError::name, &LayerError::name);
        m_report = std::move(report);
        sameRanking ? m_worst->viewport()->update() : m_worst->setRowCount(m_report.worst.size());
        showVerdict();
        m_maskTable->setPlaceholder(m_report.frozen ? tr("No element is masked")
                                                    : tr("Found when the variance freezes"));
        m_maskTable->setRowCount(m_report.masked.size());
        m_absence->setText(qt(m_report.absence));
        m_absence->setVisible(!m_report.absence.empty());
        m_content->setVisible(m_report.absence.empty());
        const bool isRun = m_report.status.has_value();
        for (QWidget* widget : std::initializer_list<QWidget*>{m_curves, m_details, m_verdict, m_mapPlot, m_rank,
                                                               m_saved, m_perStep, m_breakEven, m_freeze})
            widget->setVisible(isRun);
        m_rankPlot->setVisible(!isRun);
        m_rankCard->setVisible(!isRun || m_report.ranks.size() > 8);
        if (isRun) {
            m_axis.marks = {{StepMark::Freeze, m_report.freezeStep.value_or(0)}};
            m_axis.setExtent(0, m_report.status->step);
            m_rank->setMaximum(std::min(m_report.status->ranks, 8) - 1);
            showCurves();
        }
        showFigures();
        showMap(isRun ? *m_mapPlot : *m_rankPlot, isRun ? *m_heatmap : *m_rankHeatmap);
        std::vector<BarChart::Row> rows;
        for (const RankError& rank : m_report.ranks)
            rows.push_back({tr("rank %1").arg(rank.rank),
                            {rank.worker.value_or(0), rank.server.value_or(0)},
                            numberText(rank.worker.value_or(0), 3) +
                                (rank.server ? " + " + numberText(*rank.server, 3) : QString())});
        m_rankBars->setRows({tr("as worker"), tr("as server")}, std::move(rows));
    }

    void showFigures() {
        const std::optional<CompressionTraffic>& traffic = m_report.traffic;
        m_saved->setValue(traffic ? bytesText(traffic->saved) : QString());
        m_perStep->setValue(
            !traffic ? QString()
                     : QString("%1 → %2").arg(bytesText(traffic->plainPerStep), bytesText(traffic->compressedPerStep)));
        m_breakEven->setValue(!traffic || !traffic->extraSeconds                    ? QString()
                              : traffic->plainPerStep <= traffic->compressedPerStep ? tr("no speed")
                              : traffic->breakEvenSpeed ? speedText(*traffic->breakEvenSpeed)
                                                        : tr("any speed"));
        m_freeze->setCaption(m_report.frozen ? tr("Frozen at step") : tr("Freezes at step"));
        m_freeze->setValue(countText(m_report.freezeStep.value_or(0)));
        Index masked = 0;
        for (const MaskedTensor& tensor : m_report.masked)
            masked += tensor.masked;
        m_masked->setValue(!m_report.frozen
                               ? QString()
                               : tr("%1 of %2").arg(shortCountText(masked), shortCountText(m_report.elements)));
        const Finding advice = m_report.advice.value_or(Finding{
            Severity::Note, {}, "A checkpoint holds the errors of one step. Attach to its run to see them over time."});
        m_advice->showMessage(toneOf(advice.severity), qt(advice.message + " " + advice.advice).trimmed());
    }

    void showCurves() {
        const auto line = [this](std::string_view name, const QString& label = {}, int colour = 0,
                                 Qt::PenStyle style = Qt::SolidLine) {
            const Curve* curve = findCurve(m_report.curves, name);
            return ChartLine{curve ? *curve : Curve(), label, colour, style};
        };
        const QString later = tr("Once compression starts");
        m_bytes->setLines(
            {line("bytes_uncompressed", tr("without compression"), 1, Qt::DashLine), line("bytes_sent", tr("sent"))});
        m_loss->setLines({line("baseline_loss", tr("without compression"), 1), line("loss", tr("compressed"))});
        m_cosine->setLines({line("cosine")}, later);
        m_variance->setLines({line("variance_change")}, tr("Not sampled yet"));
        std::vector<ChartLine> errors;
        for (int rank = 0; rank <= m_rank->maximum(); ++rank) {
            errors.push_back(line(fmt::format("worker_error/{}", rank), tr("rank %1").arg(rank), rank));
            errors.push_back(line(fmt::format("server_error/{}", rank), {}, rank, Qt::DotLine));
        }
        m_errors->setLines(std::move(errors), later);
    }

    void showMap(Plot& plot, Heatmap& heatmap) {
        const ErrorMap& map = m_report.map;
        std::vector<float> finite;
        std::ranges::copy_if(map.values, std::back_inserter(finite), [](float value) { return std::isfinite(value); });
        const auto [low, high] = finite.empty() ? std::ranges::minmax_result{0.0F, 1.0F} : std::ranges::minmax(finite);
        heatmap.scale = {low, std::max<double>(high, low + 1e-6)};
        m_scale->setKeys(finite.size() < map.values.size() ? std::vector<Legend::Key>{{tr("not finite"), theme().nan}}
                                                           : std::vector<Legend::Key>(),
                         {numberText(low, 3), numberText(high, 3)});
        m_rows->setCurrentIndex(map.byTensor ? 1 : 0);
        m_mapPlot->placeholder = map.values.empty() ? tr("Errors appear once compression starts") : QString();
        m_mapCard->setNote(plainNote());

        const qsizetype prefix = sharedPrefixOf(map.rows);
        labelPositions(*plot.yAxis, std::ssize(map.rows), std::max(1, height() / 28), [&](Index row) {
            return QFontMetrics(smallFont()).elidedText(qt(map.rows[row]).mid(prefix), Qt::ElideMiddle, 240);
        });
        if (heatmap.byRank)
            labelPositions(*plot.xAxis, std::ssize(map.columns), 16,
                           [](Index rank) { return tr("rank %1").arg(rank); });
        plot.replotSoon();
    }

    QString plainNote() const {
        return m_report.status ? tr("the error that a worker keeps, over what it compressed")
                               : tr("the error that a worker keeps, over the momentum");
    }

    void describeCell(const Heatmap& heatmap, QPoint position) {
        const auto cell = heatmap.cellAt(position);
        m_mapCard->setNote(!cell
                               ? plainNote()
                               : QString("%1, %2 %3: %4")
                                     .arg(qt(m_report.map.rows[cell->first]), heatmap.byRank ? tr("rank") : tr("step"),
                                          countText(m_report.map.columns[cell->second]),
                                          numberText(heatmap.valueAt(cell->first, cell->second))));
    }

    CompressionReport m_report;
    Pending m_pending;
    Pending m_acting;
    bool m_answered = false;
    std::optional<bool> m_byTensor;
    StepAxis m_axis;
    QTimer m_poll;
    Delay m_settle{40, [this] { ask(); }};
    int m_polls = 0;

    QWidget* m_content = new QWidget;
    QLabel* m_absence = named("compression_absence", makeParagraph({}, "muted"));
    Figure* m_saved = new Figure("bytes_saved", tr("Saved by a rank"));
    Figure* m_perStep = new Figure("bytes_per_step", tr("Sent in a step"));
    Figure* m_breakEven = new Figure("break_even", tr("Pays on links below"));
    Figure* m_freeze = new Figure("freeze_step", {});
    Figure* m_masked = new Figure("masked_count", tr("Masked elements"));
    Banner* m_advice = named("freeze_advice", new Banner);

    StepPlot* m_mapPlot = named("error_map", new StepPlot(m_axis));
    Plot* m_rankPlot = new Plot;
    Heatmap* m_heatmap = addHeatmap(*m_mapPlot);
    Heatmap* m_rankHeatmap = addHeatmap(*m_rankPlot);
    Legend* m_scale = new Legend;
    Card* m_mapCard = new Card(tr("Relative error"), {{m_mapPlot, 1}, {m_rankPlot, 1}, m_scale});
    QComboBox* m_rows = nullptr;
    QSpinBox* m_rank = new QSpinBox;

    StepChart* m_errors =
        new StepChart(m_axis, "errors", tr("Worker error, and server error (dotted)"), StepChart::Plain, true);
    BarChart* m_rankBars = new BarChart("rank_errors", [](double norm) { return numberText(norm); });
    Card* m_rankCard = new Card(tr("Error by rank"), {{m_rankBars, 1}});
    TableView* m_maskTable = nullptr;
    TableView* m_worst = nullptr;
    VerdictBanner* m_verdict = named("compression_verdict", new VerdictBanner(workspace()));
    QWidget* m_curves = new QWidget;
    QWidget* m_details = new QWidget;
    StepChart* m_bytes = new StepChart(m_axis, "bytes_sent", tr("Sent by a rank"), StepChart::Bytes, true);
    StepChart* m_loss = new StepChart(m_axis, "compression_loss", tr("Loss"));
    StepChart* m_cosine = new StepChart(m_axis, "cosine", tr("Cosine to the true average"));
    StepChart* m_variance =
        new StepChart(m_axis, "variance_change", tr("Change of the variance"), StepChart::Percent, true);
};

} // namespace

Page* makeCompressionPage(Workspace& workspace) {
    return new CompressionPage(workspace);
}

} // namespace shardscope
