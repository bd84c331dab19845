#include "engine/messages/analysis.h"
#include "views/common/plot.h"
#include "views/common/table.h"
#include "views/inspector/inspector.h"
#include "views/inspector/parts.h"

#include <QComboBox>
#include <QHeaderView>
#include <QStackedWidget>
#include <QStandardItemModel>

namespace shardscope {
namespace {

struct Statistic {
    const char* title;
    std::optional<double> LayerStatistics::* member;
    const char* role;
    const char* help;
};

constexpr std::array<Statistic, 7> statistics{{
    {"Weight RMS", &LayerStatistics::weightRms, "", "Root mean square of the most exact weights"},
    {"Weight max", &LayerStatistics::weightMax, "", "The largest magnitude among the weights"},
    {"Momentum RMS", &LayerStatistics::expAvgRms, "exp_avg", "Root mean square of exp_avg"},
    {"Variance mean", &LayerStatistics::expAvgSqMean, "exp_avg_sq", "Mean of exp_avg_sq"},
    {"Update RMS", &LayerStatistics::updateRms, "update", "Of exp_avg / (√exp_avg_sq + eps)"},
    {"Update max", &LayerStatistics::updateMax, "update", "The largest magnitude of exp_avg / (√exp_avg_sq + eps)"},
    {"No gradient", &LayerStatistics::untouched, "exp_avg_sq", "The share of elements whose variance is zero"},
}};

void addState(QStandardItem& parent, const Json& state) {
    const auto add = [&](const QString& key, const Json& value) {
        const bool flatList =
            value.isArray() && value.array().size() <= 8 &&
            std::ranges::none_of(value.array(), [](const Json& item) { return item.isArray() || item.isObject(); });
        const bool branches = (value.isArray() && !flatList) || (value.isObject() && !value.object().empty());
        auto* name = new QStandardItem(key);
        if (branches)
            addState(*name, value);
        parent.appendRow({name, new QStandardItem(branches ? QString() : jsonText(value))});
    };
    if (state.isObject())
        for (const auto& [key, value] : state.object())
            add(qt(key), value);
    for (std::size_t item = 0; state.isArray() && item < state.array().size(); ++item)
        add(QString::number(item), state.array()[item]);
}

/// One statistic by layer and step. Each layer is shown against its own median, as layers differ by orders of
/// magnitude.
class SeriesMap : public Plot {
public:
    std::function<void(const CheckpointHealth&, const LayerStatistics&)> onPicked;

    SeriesMap() : m_map(new QCPColorMap(xAxis, yAxis)), m_scale(new QCPColorScale(this)) {
        setObjectName("series");
        plotLayout()->addElement(0, 1, m_scale);
        m_scale->setBarWidth(10);
        m_scale->setDataScaleType(QCPAxis::stLinear);
        m_map->setColorScale(m_scale);
        m_map->setInterpolate(false);
        m_map->setTightBoundary(false);
        auto* margins = new QCPMarginGroup(this);
        axisRect()->setMarginGroup(QCP::MarginSides(QCP::msTop) | QCP::msBottom, margins);
        m_scale->setMarginGroup(QCP::MarginSides(QCP::msTop) | QCP::msBottom, margins);
        yAxis->setRangeReversed(true);
        for (const QCPAxis* axis : {xAxis, yAxis})
            axis->grid()->setVisible(false);
        xAxis->setLabel(tr("step"));
        m_scale->setLabel(tr("times the layer's median"));
        onThemeChanged = [this] { m_map->setGradient(colourGradient(true)); };
        onThemeChanged();
        restyle();
    }

    void setSeries(std::vector<CheckpointHealth> steps, const Statistic& statistic) {
        m_steps = std::move(steps);
        m_layers.clear();
        std::map<std::string_view, std::size_t> rowOfLayer;
        for (std::size_t step = 0; step < m_steps.size(); ++step) {
            for (const LayerStatistics& layer : m_steps[step].layers) {
                const auto [row, isNew] = rowOfLayer.try_emplace(layer.layer, m_layers.size());
                if (isNew)
                    m_layers.push_back({qt(layer.layer), std::vector<const LayerStatistics*>(m_steps.size())});
                m_layers[row->second].steps[step] = &layer;
            }
        }
        draw(statistic);
    }

    void draw(const Statistic& statistic) {
        m_member = statistic.member;
        const int columns = static_cast<int>(m_steps.size());
        const int rows = static_cast<int>(m_layers.size());
        // A colour map takes its cells' size from their spacing, so it needs two of them each way.
        QCPColorMapData& cells = *m_map->data();
        cells.setSize(std::max(columns, 2), std::max(rows, 2));
        cells.setRange({0, std::max(columns, 2) - 1.0}, {0, std::max(rows, 2) - 1.0});
        cells.fillAlpha(0);
        double reach = 1;
        for (int row = 0; row < rows; ++row)
            reach = std::max(reach, fillRow(cells, row));
        m_map->setDataRange({-1.001 * reach, 1.001 * reach});
        const auto ratios = QSharedPointer<QCPAxisTickerText>::create();
        for (const double octaves : {-reach, 0.0, reach})
            ratios->addTick(octaves, numberText(std::exp2(octaves), 3));
        m_scale->axis()->setTicker(ratios);
        labelPositions(*xAxis, columns, 14, [this](Index step) { return stepText(m_steps[step]); });
        labelPositions(*yAxis, rows, 24, [this](Index row) { return m_layers[row].name.right(40); });
        replotSoon();
    }

protected:
    void mouseMoveEvent(QMouseEvent* event) override {
        const auto [step, layer] = at(event->position());
        if (!layer)
            return showToolTip(this, {}, {});
        const QString value = layer->nonFinite > 0 ? tr("%1 NaN or Inf").arg(layer->nonFinite)
                                                   : numberText((layer->*m_member).value_or(0));
        showToolTip(this, event->position(), {qt(layer->layer), tr("step %1: %2").arg(stepText(*step), value)});
    }
    void mouseReleaseEvent(QMouseEvent* event) override {
        if (const auto [step, layer] = at(event->position()); layer && event->button() == Qt::LeftButton)
            onPicked(*step, *layer);
    }

private:
    struct Layer {
        QString name;
        std::vector<const LayerStatistics*> steps;
    };

    static QString stepText(const CheckpointHealth& step) {
        return step.step ? countText(*step.step) : leafText(step.path);
    }

    /// Returns how many octaves the row strays from its median.
    double fillRow(QCPColorMapData& cells, int row) const {
        std::vector<double> values;
        for (const LayerStatistics* layer : m_layers[row].steps)
            values.push_back(layer ? (layer->*m_member).value_or(0) : 0);
        std::vector<double> sorted = values;
        std::erase_if(sorted, [](double value) { return !(value > 0 && std::isfinite(value)); });
        std::ranges::sort(sorted);
        double reach = 0;
        for (int step = 0; step < std::ssize(values); ++step) {
            const bool broken = m_layers[row].steps[step] && m_layers[row].steps[step]->nonFinite > 0;
            const bool known = values[step] > 0 && std::isfinite(values[step]);
            const double octaves = known ? std::log2(values[step] / sorted[(sorted.size() - 1) / 2]) : 0;
            cells.setCell(step, row, broken ? std::nan("") : octaves);
            cells.setAlpha(step, row, known || broken ? 255 : 0);
            reach = std::max(reach, std::abs(octaves));
        }
        return reach;
    }

    std::pair<const CheckpointHealth*, const LayerStatistics*> at(QPointF pixel) const {
        const int step = qRound(xAxis->pixelToCoord(pixel.x()));
        const int row = qRound(yAxis->pixelToCoord(pixel.y()));
        if (step < 0 || step >= std::ssize(m_steps) || row < 0 || row >= std::ssize(m_layers))
            return {};
        return {&m_steps[step], m_layers[row].steps[step]};
    }

    QCPColorMap* m_map;
    QCPColorScale* m_scale;
    std::vector<CheckpointHealth> m_steps;
    std::vector<Layer> m_layers;
    std::optional<double> LayerStatistics::* m_member = nullptr;
};

class OptimizerPage : public CheckpointPage {
public:
    explicit OptimizerPage(Workspace& workspace) : CheckpointPage(workspace, "optimizer", tr("Optimizer")) {
        QStringList titles;
        for (const Statistic& statistic : statistics)
            titles << statistic.title;
        m_statistic = makeChoice("statistic", titles, [this](int) { m_series->draw(chosenStatistic()); });
        m_statistic->setCurrentIndex(2);
        m_scopes->addWidget(m_layerTable);
        m_scopes->addWidget(m_series);
        m_layersCard->addControls({m_statistic, m_scope});

        m_state->setHorizontalHeaderLabels({tr("Key"), tr("Value")});
        QTreeView* state = named("state", makeTable(m_state));
        state->setRootIsDecorated(true);
        state->setIndentation(14);
        state->header()->resizeSection(0, 210);
        QWidget* below = makeSplitter(Qt::Horizontal, {{m_groupsCard, 65}, {new Card(tr("Other state"), {state}), 35}});
        setLayout(column({m_findingsCard, {makeSplitter(Qt::Vertical, {{m_layersCard, 62}, {below, 38}}), 1}}));

        m_layerTable->onPicked = [this](int row) { selection().setTensor(m_layers[row].tensor); };
        m_layerTable->onOpened = [this](int row) {
            selection().setTensor(m_layers[row].tensor);
            emit this->workspace().viewRequested("tensor");
        };
        m_series->onPicked = [this](const CheckpointHealth& step, const LayerStatistics& layer) {
            selection().setElement(layer.tensor, chosenStatistic().role, {});
            this->workspace().openCheckpoint({.path = step.path}, "tensor");
        };
    }

    Table table() const override { return m_layerTable->table(); }

protected:
    void refresh(Selection::Changes changes) override {
        if (!selection().hasCheckpoint()) {
            m_examining = {};
            m_examiningSeries = {};
            return;
        }
        if (changes & Selection::Checkpoint) {
            showState();
            examine();
        }
        if (changes & (Selection::Checkpoint | Selection::Series))
            showScope();
    }

private:
    TableView* makeLayerTable() {
        std::vector<Column> columns{
            {tr("Layer"), 0, Column::Left, [this](int row) { return Cell{qt(m_layers[row].layer)}; }},
            {tr("Elements"), 90, Column::Right, [this](int row) {
                 return Cell{shortCountText(m_layers[row].elements), static_cast<qlonglong>(m_layers[row].elements)};
             }}};
        for (std::size_t at = 0; at < statistics.size(); ++at) {
            const auto cell = [this, at](int row) {
                const std::optional<double> value = m_layers[row].*statistics[at].member;
                if (value && statistics[at].member == &LayerStatistics::untouched)
                    return Cell{QString::number(100 * *value, 'g', 3) + '%', *value, *value};
                return numberCell(value, m_largest[at]);
            };
            columns.push_back({statistics[at].title, 116, Column::Right, cell, statistics[at].help});
        }
        columns.push_back({tr("NaN, Inf"), 84, Column::Right, [this](int row) {
                               Cell cell = countCell(m_layers[row].nonFinite);
                               cell.tone = m_layers[row].nonFinite > 0 ? std::optional(Tone::Bad) : std::nullopt;
                               return cell;
                           }});
        return new TableView("layers", std::move(columns));
    }

    TableView* makeGroupTable() {
        static constexpr std::array<std::string_view, 4> usual{"lr", "betas", "eps", "weight_decay"};
        std::vector<Column> columns{
            {tr("Group"), 58, Column::Right, [](int row) { return countCell(row); }},
            {tr("Tensors"), 70, Column::Right, [this](int row) { return countCell(m_groups[row].tensors); }},
            {tr("Step"), 76, Column::Right, [this](int row) { return countCell(m_groups[row].step); }}};
        for (const std::string_view key : usual)
            columns.push_back({qt(key),
                               key == "eps"  ? 70
                               : key == "lr" ? 100
                                             : 112,
                               Column::Right, [this, key](int row) {
                                   const Json* value = m_groups[row].hyperparameters.find(key);
                                   return Cell{!value              ? QString()
                                               : value->isNumber() ? numberText(value->number(), 5)
                                                                   : jsonText(*value)};
                               }});
        columns.push_back({tr("Other"), 0, Column::Left, [this](int row) {
                               QStringList rest;
                               if (const Json& all = m_groups[row].hyperparameters; all.isObject())
                                   for (const auto& [key, value] : all.object())
                                       if (std::ranges::count(usual, key) == 0)
                                           rest << qt(key) + '=' + jsonText(value);
                               return Cell{rest.join(", ")};
                           }});
        auto* table = new TableView("groups", std::move(columns));
        table->setTextElideMode(Qt::ElideRight);
        table->setPlaceholder(tr("This checkpoint has no optimizer."));
        return table;
    }

    void showState() {
        const InspectReply& summary = selection().summary();
        m_groups = summary.groups;
        m_groupTable->setRowCount(m_groups.size());
        QStringList facts;
        if (summary.step)
            facts << tr("step %1").arg(countText(*summary.step));
        if (summary.lossScale)
            facts << tr("loss scale %1").arg(numberText(*summary.lossScale, 10));
        m_groupsCard->setNote(facts.join("  ·  "));
        m_state->setRowCount(0);
        addState(*m_state->invisibleRootItem(), summary.state);
    }

    void examine() {
        const auto offerAgain = [this](Tone tone, const QString& text) {
            m_examining = {};
            m_progress->showMessage(tone, text, tr("Examine"), [this] { examine(); });
        };
        m_layerTable->setRowCount(0);
        m_findings->setFindings({});
        m_findingsCard->setNote({});
        m_progress->showMessage(Tone::Note, tr("Reading every weight and moment…"), tr("Cancel"),
                                [offerAgain] { offerAgain(Tone::Note, tr("Not examined.")); });
        m_examining = backend().send(
            DoctorRequest{{selection().checkpoint()}},
            [this](DoctorReply reply) {
                CheckpointHealth health =
                    reply.checkpoints.empty() ? CheckpointHealth() : std::move(reply.checkpoints.back());
                m_progress->hide();
                if (const Finding* found = nonFiniteErrorIn(health.findings);
                    found && !nonFiniteErrorIn(selection().findings())) {
                    std::vector<Finding> findings = selection().findings();
                    findings.push_back(*found);
                    selection().setFindings(std::move(findings), selection().deepChecked());
                }
                m_findings->setFindings(
                    health.findings, tr("The doctor found nothing wrong with the weights or the optimizer's state."));
                m_findingsCard->setNote(health.findings.empty() ? QString() : tr("Click one to land on its elements."));
                m_layers = std::move(health.layers);
                m_largest = {};
                for (const LayerStatistics& layer : m_layers)
                    for (std::size_t at = 0; at < statistics.size(); ++at)
                        if (const double value = (layer.*statistics[at].member).value_or(0); std::isfinite(value))
                            m_largest[at] = std::max(m_largest[at], value);
                m_layerTable->setRowCount(m_layers.size());
            },
            [offerAgain](const QString& error) { offerAgain(Tone::Bad, error); });
    }

    void showScope() {
        const std::string& folder = selection().series();
        m_scope->setVisible(!folder.empty());
        if (folder.empty() || (m_scope->currentIndex() == 0 && m_examiningSeries.active())) {
            m_scope->setCurrentIndex(0);
            m_examiningSeries = {};
            m_seriesShown.clear();
        }
        const bool overSteps = m_scope->currentIndex() == 1;
        m_statistic->setVisible(overSteps);
        m_scopes->setCurrentIndex(m_scope->currentIndex());
        if (overSteps && std::exchange(m_seriesShown, folder) != folder) {
            m_series->setSeries({}, chosenStatistic());
            m_seriesNote = tr("Reading every step…");
            const auto conclude = [this](const QString& note) {
                m_seriesNote = note;
                showScope();
            };
            m_examiningSeries = backend().send(
                DoctorRequest{{{.path = folder}}},
                [this, conclude](DoctorReply reply) {
                    m_series->setSeries(std::move(reply.checkpoints), chosenStatistic());
                    conclude((reply.healthy ? tr("Every step is healthy.")
                              : reply.lastHealthyStep
                                  ? tr("The last healthy step is %1.").arg(countText(*reply.lastHealthyStep))
                                  : tr("The first step is not healthy.")) +
                             tr(" Pink is NaN or Inf. Click a cell to open it."));
                },
                conclude);
        }
        m_layersCard->setNote(overSteps ? m_seriesNote : tr("Double-click a layer to see its largest tensor."));
    }

    const Statistic& chosenStatistic() const { return statistics[m_statistic->currentIndex()]; }

    Banner* m_progress = named("examining", new Banner);
    FindingList* m_findings = new FindingList(workspace(), 230);
    Card* m_findingsCard = new Card(tr("Findings"), {m_progress, m_findings});
    TableView* m_layerTable = makeLayerTable();
    SeriesMap* m_series = new SeriesMap;
    QStackedWidget* m_scopes = new QStackedWidget;
    Card* m_layersCard = named("layers_card", new Card(tr("Layers"), {m_scopes}));
    QComboBox* m_scope = makeChoice("scope", {tr("This step"), tr("All steps")}, [this](int) { showScope(); });
    QComboBox* m_statistic;
    TableView* m_groupTable = makeGroupTable();
    Card* m_groupsCard = named("groups_card", new Card(tr("Parameter groups"), {m_groupTable}));
    QStandardItemModel* m_state = new QStandardItemModel(0, 2, this);

    std::vector<LayerStatistics> m_layers;
    std::array<double, statistics.size()> m_largest{};
    std::vector<GroupInfo> m_groups;
    /// These keep the folder whose steps are drawn or being read, and what was concluded.
    std::string m_seriesShown;
    QString m_seriesNote;
    Pending m_examining, m_examiningSeries;
};

} // namespace

Page* makeOptimizerPage(Workspace& workspace) {
    return new OptimizerPage(workspace);
}

} // namespace shardscope
