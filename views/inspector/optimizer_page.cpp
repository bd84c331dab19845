#include "engine/messages/analysis.h"
#include "views/common/table.h"
#include "views/inspector/distributions.h"
#include "views/inspector/inspector.h"
#include "views/inspector/parts.h"

#include <QHeaderView>
#include <QStandardItemModel>

namespace shardscope {
namespace {

struct Statistic {
    const char* title;
    std::optional<double> LayerStatistics::* member;
    const char* help;
};

constexpr std::array<Statistic, 7> statistics{{
    {"Weight RMS", &LayerStatistics::weightRms, "Root mean square of the most exact weights"},
    {"Weight max", &LayerStatistics::weightMax, "The largest magnitude among the weights"},
    {"Momentum RMS", &LayerStatistics::expAvgRms, "Root mean square of exp_avg"},
    {"Variance mean", &LayerStatistics::expAvgSqMean, "Mean of exp_avg_sq"},
    {"Update RMS", &LayerStatistics::updateRms, "Of exp_avg / (√exp_avg_sq + eps)"},
    {"Update max", &LayerStatistics::updateMax, "The largest magnitude of exp_avg / (√exp_avg_sq + eps)"},
    {"No gradient", &LayerStatistics::untouched, "The share of elements whose variance is zero"},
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

class OptimizerPage : public CheckpointPage {
public:
    explicit OptimizerPage(Workspace& workspace) : CheckpointPage(workspace, "optimizer", tr("Optimizer")) {
        m_layersCard->setNote(tr("Click a layer for its distributions, or double-click for its largest tensor."));
        m_layersCard->addControls({m_overSteps});
        m_state->setHorizontalHeaderLabels({tr("Key"), tr("Value")});
        QTreeView* state = named("state", makeTable(m_state));
        state->setRootIsDecorated(true);
        state->setIndentation(14);
        state->header()->resizeSection(0, 210);
        QWidget* below = makeSplitter(Qt::Horizontal, {{m_groupsCard, 65}, {new Card(tr("Other state"), {state}), 35}});
        setLayout(column({m_findingsCard,
                          {makeSplitter(Qt::Vertical, {{m_layersCard, 38}, {m_distributions, 38}, {below, 24}}), 1}}));

        m_layerTable->onPicked = [this](int row) {
            selection().setTensor(m_layers[row].tensor);
            showDistributions();
        };
        m_layerTable->onOpened = [this](int row) {
            selection().setTensor(m_layers[row].tensor);
            emit this->workspace().viewRequested("tensor");
        };
    }

    Table table() const override { return m_layerTable->table(); }

protected:
    void refresh(Selection::Changes changes) override {
        if (!selection().hasCheckpoint()) {
            m_examining = {};
            return m_distributions->showLayer({});
        }
        if (changes & Selection::Checkpoint) {
            showState();
            examine();
        }
        m_overSteps->setHidden(selection().series().empty());
        if (changes & (Selection::Checkpoint | Selection::Series))
            showDistributions();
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
                // The layer with the largest update is the most likely to be of interest.
                auto layer = std::ranges::find(m_layers, selection().tensor(), &LayerStatistics::tensor);
                layer = layer != m_layers.end() && layer->updateRms
                            ? layer
                            : std::ranges::max_element(m_layers, {}, &LayerStatistics::updateRms);
                if (layer != m_layers.end())
                    m_layerTable->setCurrentRow(static_cast<int>(layer - m_layers.begin()));
                showDistributions();
            },
            [offerAgain](const QString& error) { offerAgain(Tone::Bad, error); });
    }

    void showDistributions() {
        const std::optional<int> row = m_layerTable->currentRow();
        m_distributions->showLayer({selection().checkpoint(), selection().series(), row ? m_layers[*row].layer : ""});
    }

    Banner* m_progress = named("examining", new Banner);
    FindingList* m_findings = new FindingList(workspace(), 230);
    Card* m_findingsCard = new Card(tr("Findings"), {m_progress, m_findings});
    TableView* m_layerTable = makeLayerTable();
    Card* m_layersCard = named("layers_card", new Card(tr("Layers"), {m_layerTable}));
    QPushButton* m_overSteps =
        named("over_steps", makeButton(tr("All Steps"), [this] { emit workspace().viewRequested("health"); }, "link"));
    Distributions* m_distributions = new Distributions(backend());
    TableView* m_groupTable = makeGroupTable();
    Card* m_groupsCard = named("groups_card", new Card(tr("Parameter groups"), {m_groupTable}));
    QStandardItemModel* m_state = new QStandardItemModel(0, 2, this);

    std::vector<LayerStatistics> m_layers;
    std::array<double, statistics.size()> m_largest{};
    std::vector<GroupInfo> m_groups;
    Pending m_examining;
};

} // namespace

Page* makeOptimizerPage(Workspace& workspace) {
    return new OptimizerPage(workspace);
}

} // namespace shardscope
