#include "views/common/table.h"
#include "views/common/theme.h"
#include "views/inspector/inspector.h"
#include "views/inspector/parts.h"
#include "views/inspector/tensor_parts.h"

#include <QAction>
#include <QCheckBox>
#include <QComboBox>
#include <QLineEdit>
#include <QRegularExpression>
#include <QScopedValueRollback>
#include <QSpinBox>

#include <cmath>

namespace shardscope {
namespace {

constexpr int histogramBins = 160;
/// A view of this many columns and rows is near enough to read the values.
constexpr QSizeF closeUp(13, 15);

QString valueText(const Json& value) {
    return value.isNull()                        ? QObject::tr("unreadable")
           : value.isInteger() || value.isBool() ? qt(toText(value))
                                                 : numberText(value.number(), 9);
}

class TensorPage : public CheckpointPage {
public:
    explicit TensorPage(Workspace& workspace) : CheckpointPage(workspace, "tensor", tr("Tensor")) {
        m_mapCard =
            named("map_card", new Card({}, {makeToolBar(), m_slices, {m_map, 1}, row({{m_legend, 1}, m_status})}));
        m_mapCard->addControls({m_difference, m_replica, m_quantity});
        m_replica->setPrefix(tr("copy "));
        m_replica->hide();
        auto* values = new Card(tr("Values"), {{m_histogram, 1}, m_figures});
        values->addControls({m_autoRange});
        m_table->setPlaceholder(tr("Click an element to see its value, rank and file."));
        setLayout(column({makeSplitter(
            Qt::Vertical, {{m_mapCard, 67}, {makeSplitter(Qt::Horizontal, {{values, 42}, {m_pickCard, 58}}), 33}})}));

        setFocusProxy(m_map);
        m_map->onViewChanged = [this] { loadTile(); };
        m_map->onHover = [this](std::optional<QPointF> point) { hover(point); };
        const auto pickAt = [this](QPointF point, bool zoom) {
            if (m_map->tile())
                pick(elementAt(m_slices->indexAt(point), shape()), zoom);
        };
        m_map->onClick = [pickAt](QPointF point) { pickAt(point, false); };
        m_map->onDoubleClick = [pickAt](QPointF point) { pickAt(point, true); };
        m_table->onOpened = [this](int row) {
            selection().setRank(m_pick.values[row].rank);
            emit this->workspace().viewRequested("shards");
        };
        connect(m_replica, &QSpinBox::valueChanged, this, [this] { chooseValues(); });
        connect(m_difference, &QCheckBox::clicked, this, [this] { chooseValues(); });
    }

    QWidget* picture() override { return m_mapCard; }

    Table table() const override {
        Table rows{{"From", "To", "Count"}};
        if (!m_statistics)
            return rows;
        const Histogram& histogram = m_logarithmic->isChecked() ? m_statistics->logHistogram : m_statistics->histogram;
        for (std::size_t bin = 0; bin < histogram.counts.size(); ++bin)
            rows << QStringList{numberText(histogram.edges[bin], 17), numberText(histogram.edges[bin + 1], 17),
                                QString::number(histogram.counts[bin])};
        return rows;
    }

protected:
    void refresh(Selection::Changes changes) override {
        const std::string& baseline = selection().baseline().path;
        m_difference->setVisible(!baseline.empty());
        m_difference->setText(tr("Minus %1").arg(leafText(baseline).left(40).replace('&', "&&")));
        if (changes & Selection::Baseline)
            m_difference->setChecked(!baseline.empty());
        if (changes & Selection::Tensor)
            return loadTensor();
        if (changes & (Selection::Role | Selection::Baseline))
            chooseValues();
        if (changes & Selection::Element)
            followElement(m_zoomToPick);
    }

    void themeChanged() override {
        m_map->recolour();
        rescale();
        showLegend();
    }

private:
    TableView* makePickTable() {
        const auto at = [this](int row) -> const PickedValue& { return m_pick.values[row]; };
        return new TableView(
            "picked", {{tr("Of"), 156, Column::Left,
                        [at](int row) {
                            return Cell{qt(at(row).signal) +
                                        (at(row).replica > 0 ? tr(", copy %1").arg(at(row).replica + 1) : "")};
                        }},
                       {tr("Value"), 130, Column::Right,
                        [at](int row) {
                            const Json& value = at(row).value;
                            const bool bad = value.isNull() || (!value.isBool() && !std::isfinite(value.number()));
                            return Cell{.text = valueText(value),
                                        .tone = bad ? std::optional(Tone::Bad) : std::nullopt};
                        }},
                       {tr("Rank"), 58, Column::Right, [at](int row) { return countCell(at(row).rank); }},
                       {tr("File"), 0, Column::Left, [at](int row) { return Cell{qt(at(row).file)}; }},
                       {tr("Byte"), 100, Column::Right, [at](int row) { return countCell(at(row).byteOffset); }}});
    }

    QLayout* makeToolBar() {
        m_goTo->setPlaceholderText(tr("Go to index (Ctrl+G)"));
        m_goTo->setFixedWidth(170);
        connect(m_goTo, &QLineEdit::returnPressed, this, [this] { goToTyped(); });
        addAction(tr("Go to &Index"), {"Ctrl+G"}, this, [this] {
            m_goTo->setFocus();
            m_goTo->selectAll();
        })->setObjectName("go_to_index");
        const auto searchButton = [this](const char* name, const QString& text, const char* keys, SearchGoal goal) {
            addAction(text, {keys}, this, [this, goal] { search(goal); })->setObjectName(name);
            QPushButton* button = named(name, makeButton(text, [this, goal] { search(goal); }));
            button->setToolTip(keys);
            return button;
        };
        connect(m_logarithmic, &QCheckBox::clicked, this, [this] { resetRange(); });
        auto* borders = named("borders", new QCheckBox(tr("Shard borders")));
        borders->setChecked(true);
        connect(borders, &QCheckBox::clicked, this, [this](bool on) { m_map->setBordersShown(on); });
        return row({m_goTo, searchButton("largest", tr("Largest Value"), "Ctrl+L", SearchGoal::Largest),
                    searchButton("next_nan", tr("Next NaN or Inf"), "F3", SearchGoal::NextNonFinite), Stretch{},
                    row({m_logarithmic, borders, zoomButtons(*m_map)}, 16)});
    }

    const std::vector<Index>& shape() const { return m_tensor->tensor.shape; }

    void loadTensor() {
        for (Pending* pending : {&m_loadingTensor, &m_loadingTile, &m_loadingStatistics, &m_picking, &m_searching})
            *pending = {};
        m_tensor.reset();
        m_values = {};
        m_statistics.reset();
        m_quantity->clear();
        m_table->setRowCount(0);
        m_figures->clear();
        m_mapCard->setTitle(qt(selection().tensor()));
        m_mapCard->setNote({});
        m_map->clear(selection().tensor().empty() ? tr("This checkpoint has no tensor.") : QString());
        rescale();
        if (selection().tensor().empty())
            return;
        m_loadingTensor = backend().send(
            TensorPiecesRequest{selection().checkpoint(), selection().tensor(), 0},
            [this](TensorPiecesReply reply) {
                if (reply.signalNames.empty() || elementCount(reply.tensor.shape) == 0) {
                    m_map->clear(reply.signalNames.empty() ? tr("Values of this type cannot be drawn.")
                                                           : tr("This tensor has no elements."));
                    return;
                }
                for (const std::string& name : reply.signalNames)
                    m_quantity->addItem(qt(name));
                m_slices->setShape(reply.tensor.shape);
                m_map->setWorld(m_slices->matrixSize(), {6, 5});
                m_tensor = std::move(reply);
                chooseValues();
                followElement(true);
            },
            [this](const QString& error) { m_map->clear(error); });
    }

    void chooseValues() {
        if (!m_tensor)
            return;
        m_quantity->setCurrentText(qt(m_tensor->tensor.source));
        m_quantity->setCurrentText(qt(selection().role()));
        QuantityRef values{selection().checkpoint(), selection().tensor(),
                           m_tensor->signalNames[m_quantity->currentIndex()]};
        const auto role = std::ranges::find(m_tensor->tensor.roles, values.signal, &RoleInfo::role);
        const bool stored = role != m_tensor->tensor.roles.end();
        const QSignalBlocker quiet(m_replica);
        m_replica->setRange(1, stored ? static_cast<int>(role->replicas) : 1);
        m_replica->setSuffix(tr(" of %1").arg(m_replica->maximum()));
        m_replica->setVisible(m_replica->maximum() > 1);
        if (m_replica->maximum() > 1)
            values.replica = m_replica->value() - 1;
        if (m_difference->isChecked())
            values.baseline = selection().baseline();
        m_mapCard->setNote(shapeText(shape()) + "  ·  " +
                           (stored                                   ? qt(role->dtype)
                            : values.signal == quantity_name::update ? "exp_avg / (√exp_avg_sq + eps)"
                                                                     : tr("the master minus its 16-bit copy")));
        if (std::exchange(m_values, values) == values)
            return;
        m_range.reset();
        m_searching = {};
        loadSlice();
        loadStatistics();
    }

    void loadSlice() {
        m_loadingTile = {};
        m_map->clear(tr("Reading…"));
        if (m_slices->matrixSize() != m_map->world())
            m_map->setWorld(m_slices->matrixSize(), {6, 5});
        if (!m_loadingTile.active())
            loadTile();
        followElement(false);
    }

    void loadTile() {
        // A preview is worth waiting for while the wheel turns; a scan of a view that is gone is not.
        m_viewMoved = m_loadingTile.active() && m_previewing;
        if (m_tensor && !m_viewMoved && !m_values.tensor.empty())
            requestTile(true);
    }

    void requestTile(bool preview) {
        m_loadingTile = {};
        if (m_map->showsAllExactly())
            return showLegend();
        TileRequest request = m_map->wanted();
        request.values = m_values;
        request.preview = m_previewing = preview;
        m_slices->describeIn(request);
        m_loadingTile = backend().send(
            request, [this](TileReply reply) { showTile(std::move(reply)); },
            [this](const QString& error) { m_map->clear(error); });
    }

    void showTile(TileReply reply) {
        const bool exact = reply.exact;
        const bool first = !m_map->tile();
        try {
            m_map->addTile(std::move(reply));
        } catch (const Error& error) {
            m_map->clear(errorText(error));
            return;
        }
        if (first || !m_statistics)
            rescale();
        showLegend();
        if (std::exchange(m_viewMoved, false))
            requestTile(true);
        else if (!exact && m_previewing)
            requestTile(false);
    }

    void loadStatistics() {
        m_statistics.reset();
        m_figures->setText(tr("Reading every value…"));
        rescale();
        m_loadingStatistics = backend().send(
            StatisticsRequest{.checkpoint = m_values.checkpoint,
                              .tensors = {m_values.tensor},
                              .signalNames = {m_values.signal},
                              .bins = histogramBins,
                              .baseline = m_values.baseline},
            [this](StatisticsReply reply) {
                if (reply.tensors.empty() || !reply.tensors.front().error.empty())
                    return m_figures->setText(reply.tensors.empty() ? QString() : qt(reply.tensors.front().error));
                m_statistics = std::move(reply.tensors.front());
                const Summary& s = m_statistics->summary;
                m_figures->setText(tr("min %1 · max %2 · mean %3 · RMS %4\n%5 zero · %6 NaN · %7 Inf")
                                       .arg(numberText(s.min), numberText(s.max), numberText(s.mean), numberText(s.rms),
                                            countText(s.zeros), countText(s.nans), countText(s.infinities)) +
                                   (m_values.replica.value_or(0) > 0 ? tr(" · all of copy 1") : ""));
                rescale();
            },
            [this](const QString& error) { m_figures->setText(error); });
    }

    void rescale() {
        ColourScale scale{.logarithmic = m_logarithmic->isChecked()};
        const Heatmap::Tile* tile = m_map->tile();
        const double least = m_statistics ? m_statistics->summary.min : tile ? tile->reply.min : 0;
        const double greatest = m_statistics ? m_statistics->summary.max : tile ? tile->reply.max : 1;
        const double magnitude = std::max(-least, greatest);
        if (m_range) {
            std::tie(scale.low, scale.high) = *m_range;
        } else if (scale.logarithmic) {
            scale.high = magnitude > 0 ? magnitude : 1;
            const bool known = m_statistics && !m_statistics->logHistogram.edges.empty();
            scale.low = known ? m_statistics->logHistogram.edges.front() : scale.high * 1e-6;
        } else {
            std::tie(scale.low, scale.high) =
                least < 0 && greatest > 0 ? std::pair(-magnitude, magnitude) : std::pair(least, greatest);
        }
        m_map->setScale(scale);
        m_autoRange->setEnabled(m_range.has_value());
        m_histogram->setHistogram(!m_statistics       ? Histogram()
                                  : scale.logarithmic ? m_statistics->logHistogram
                                                      : m_statistics->histogram,
                                  scale);
    }

    void showLegend() {
        const Heatmap::Tile* tile = m_map->tile();
        if (!tile)
            return;
        const TileReply& reply = tile->reply;
        std::vector<Legend::Key> keys{{"NaN", theme().nan}, {"Inf", theme().infinity}};
        if (std::ranges::any_of(tile->flags, [](char flags) { return flags & cell_flag::lost; }))
            keys.push_back({tr("unreadable"), colourOf(ByteUse::Lost)});
        if (reply.rowsPerCell * reply.columnsPerCell > 1)
            keys.push_back(
                {tr("Each cell shows the largest magnitude of %1 × %2 elements; the largest in view is ringed.")
                     .arg(reply.rowsPerCell)
                     .arg(reply.columnsPerCell)});
        m_legend->setKeys(std::move(keys));
        say(reply.exact ? "muted" : "warning",
            reply.exact ? tr("Exact") : tr("Preview from some rows; reading them all…"));
    }

    void hover(std::optional<QPointF> point) {
        const Heatmap::Tile* tile = m_map->tile();
        const std::optional<Index> cell = tile && point ? tile->cellAt(*point) : std::nullopt;
        if (!cell)
            return showToolTip(m_map, {}, {});
        const bool single = tile->reply.rowsPerCell * tile->reply.columnsPerCell == 1;
        QStringList lines{indexText(m_slices->indexAt(*point))};
        if (!std::isnan(tile->values[*cell]))
            lines << (single ? "" : tr("largest near here: ")) + numberText(tile->values[*cell], 7);
        for (const auto& [flag, text] :
             {std::pair{cell_flag::nan, "NaN"}, {cell_flag::infinity, "Inf"}, {cell_flag::lost, "unreadable"}})
            if (tile->flags.at(*cell) & flag)
                lines << text;
        showToolTip(m_map, m_map->toPixel(*point), lines);
    }

    void pick(std::optional<Index> element, bool zoom) {
        const QScopedValueRollback restore(m_zoomToPick, zoom);
        selection().setElement(selection().tensor(), selection().role(), element);
    }

    void followElement(bool zoom) {
        m_picking = {};
        const std::optional<Index> element = selection().element();
        if (!m_tensor || !element || *element >= elementCount(shape())) {
            m_map->setPicked({});
            m_table->setRowCount(0);
            m_pickCard->setTitle(tr("Element"));
            m_pickCard->setNote({});
            return;
        }
        const std::vector<Index> index = indexOfElement(*element, shape());
        if (zoom) {
            m_slices->moveTo(index);
            if (const std::optional<QPointF> cell = m_slices->cellOf(index))
                m_map->setView({*cell - QPointF(closeUp.width() - 1, closeUp.height() - 1) / 2, closeUp});
        }
        m_map->setPicked(m_slices->cellOf(index));
        m_picking = backend().send(
            PickRequest{m_values, index},
            [this](PickReply reply) {
                m_pick = std::move(reply);
                m_pickCard->setTitle(tr("Element %1").arg(indexText(m_pick.index)));
                m_pickCard->setNote("= " + valueText(m_pick.shown));
                m_table->setRowCount(m_pick.values.size());
                const auto shown = std::ranges::find_if(m_pick.values, [this](const PickedValue& value) {
                    return value.signal == m_values.signal && value.replica == m_values.replica.value_or(0);
                });
                if (shown == m_pick.values.end())
                    return;
                m_table->setCurrentRow(static_cast<int>(shown - m_pick.values.begin()));
                if (shown->rank) {
                    m_pickCard->setNote(m_pickCard->note() + tr(", on rank %1 in ").arg(*shown->rank) +
                                        qt(shown->file));
                    selection().setRank(shown->rank);
                }
            },
            [this](const QString& error) { m_pickCard->setNote(error); });
    }

    void goToTyped() {
        if (!m_tensor)
            return;
        std::vector<Index> index;
        bool numbers = true;
        for (const QString& word : m_goTo->text().split(QRegularExpression(R"([\s,\[\]()]+)"), Qt::SkipEmptyParts))
            if (numbers)
                index.push_back(word.toLongLong(&numbers));
        // One number counts in the flattened tensor, as findings do.
        const std::vector<Index> bounds = index.size() == 1 ? std::vector{elementCount(shape())} : shape();
        const std::optional<Index> element = numbers ? elementAt(index, bounds) : std::nullopt;
        if (!element)
            return say("bad", tr("That is no index into %1.").arg(shapeText(shape())));
        pick(element, true);
        m_map->setFocus();
    }

    void search(SearchGoal goal) {
        if (!m_tensor)
            return;
        say("muted", tr("Searching…"));
        m_searching = backend().send(
            SearchRequest{m_values, goal, goal == SearchGoal::NextNonFinite ? selection().element() : std::nullopt},
            [this, goal](const SearchReply& found) {
                if (!found.element) {
                    say("good", goal == SearchGoal::NextNonFinite ? tr("There is no NaN or Inf here.")
                                                                  : tr("There is no finite value here."));
                    return;
                }
                showLegend();
                pick(found.element, true);
            },
            [this](const QString& error) { say("bad", error.left(120)); });
    }

    void say(const char* look, const QString& text) {
        setLook(m_status, look);
        m_status->setText(text);
    }
    void resetRange() {
        m_range.reset();
        rescale();
    }

    Heatmap* m_map = new Heatmap;
    Legend* m_legend = named("legend", new Legend);
    QLabel* m_status = named("status", makeLabel({}, "muted"));
    SliceBar* m_slices = new SliceBar([this] { loadSlice(); });
    QComboBox* m_quantity =
        makeChoice("signal", {}, [this](int chosen) { selection().setRole(m_tensor->signalNames[chosen]); });
    QSpinBox* m_replica = named("replica", new QSpinBox);
    QCheckBox* m_difference = named("difference", new QCheckBox);
    QCheckBox* m_logarithmic = named("logarithmic", new QCheckBox(tr("Log scale")));
    QLineEdit* m_goTo = named("go_to", new QLineEdit);
    Card* m_mapCard = nullptr;
    HistogramView* m_histogram = new HistogramView([this](double low, double high) {
        m_range = {low, high};
        rescale();
    });
    QLabel* m_figures = named("figures", makeParagraph({}, "muted"));
    QPushButton* m_autoRange = named("auto_range", makeButton(tr("Full Range"), [this] { resetRange(); }, "link"));
    TableView* m_table = makePickTable();
    Card* m_pickCard = named("pick_card", new Card(tr("Element"), {m_table}));

    /// This is empty while the tensor loads.
    std::optional<TensorPiecesReply> m_tensor;
    QuantityRef m_values;
    std::optional<QuantityStatistics> m_statistics;
    std::optional<std::pair<double, double>> m_range;
    PickReply m_pick;
    bool m_previewing = false;
    bool m_viewMoved = false;
    bool m_zoomToPick = true;
    Pending m_loadingTensor, m_loadingTile, m_loadingStatistics, m_picking, m_searching;
};

} // namespace

Page* makeTensorPage(Workspace& workspace) {
    return new TensorPage(workspace);
}

} // namespace shardscope
