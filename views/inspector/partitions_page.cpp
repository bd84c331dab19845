#include "engine/support/text.h"
#include "views/common/table.h"
#include "views/common/theme.h"
#include "views/inspector/inspector.h"
#include "views/inspector/rank_grid.h"

#include <QComboBox>
#include <QSpinBox>

namespace shardscope {
namespace {

class PartitionsPage : public CheckpointPage {
public:
    explicit PartitionsPage(Workspace& workspace) : CheckpointPage(workspace, "partitions", tr("Partitions")) {
        m_replica->setPrefix(tr("copy "));
        connect(m_replica, &QSpinBox::valueChanged, this, [this] { showRegions(); });
        m_tensorCard->addControls({m_replica, m_role, zoomButtons(*m_regions)});
        m_table->setPlaceholder(tr("Click a rank to see what it holds."));
        setLayout(column(
            {makeSplitter(Qt::Vertical, {{makeSplitter(Qt::Horizontal, {{m_gridCard, 44}, {m_rankCard, 56}}), 48},
                                         {m_tensorCard, 52}})}));

        setFocusProxy(m_grid);
        m_grid->onPicked = [this](int rank) { selection().setRank(rank); };
        m_grid->onArranged = [this] { showLegend(); };
        m_table->onPicked = [this](int row) {
            if (const auto& names = selection().catalog().names; m_holdings[row].tensor < std::ssize(names))
                selection().setTensor(names[m_holdings[row].tensor]);
        };
        m_regions->onClick = [this](QPointF point) { pickRegion(point); };
        m_regions->onHover = [this](std::optional<QPointF> point) {
            const PieceInfo* piece = point ? m_regions->pieceAt(*point) : nullptr;
            showToolTip(m_regions, m_regions->toPixel(point.value_or(QPointF())),
                        piece ? pieceLines(*piece) : QStringList());
        };
    }

    Table table() const override {
        const RanksReply& ranks = m_grid->ranks();
        Table rows{{"Rank", "Data", "Tensor", "Stage", "Status", "Files", "Bytes"}};
        for (const std::string& role : ranks.roles)
            rows[0] << qt(role);
        for (int rank = 0; rank < std::ssize(ranks.ranks) && selection().hasCheckpoint(); ++rank) {
            const RankLoad& load = ranks.ranks[rank];
            const Coordinates at = selection().summary().topology.coordinatesOf(rank);
            rows << QStringList{QString::number(rank),      QString::number(at.dp), QString::number(at.tp),
                                QString::number(at.pp),     qt(load.status),        QString::number(load.files),
                                QString::number(load.bytes)};
            for (const Index bytes : load.bytesByRole)
                rows.back() << QString::number(bytes);
        }
        return rows;
    }

protected:
    void refresh(Selection::Changes changes) override {
        if (!selection().hasCheckpoint()) {
            for (Pending* pending : {&m_loadingRanks, &m_loadingHoldings, &m_loadingPieces})
                *pending = {};
            return;
        }
        if (changes & Selection::Checkpoint)
            loadRanks();
        if (changes & Selection::Rank)
            loadHoldings();
        if (changes & Selection::Tensor)
            loadPieces();
        else if (changes & Selection::Role)
            showRegions();
    }

    void themeChanged() override { showLegend(); }

private:
    TableView* makeHoldingTable() {
        return new TableView(
            "holdings",
            {{tr("Tensor"), 0, Column::Left, [this](int row) { return Cell{nameOf(m_holdings[row])}; }},
             {tr("Roles"), 250, Column::Left, [this](int row) { return Cell{qt(join(m_holdings[row].roles, ", "))}; }},
             {tr("Share"), 74, Column::Right,
              [this](int row) {
                  const double share = m_holdings[row].share;
                  return Cell{QString::number(100 * share, 'g', 3) + '%', share, share};
              },
              tr("The most that this rank holds of any one role of the tensor")},
             {tr("Size"), 90, Column::Right, [this](int row) { return bytesCell(m_holdings[row].bytes); }}});
    }

    QString nameOf(const Holding& holding) const {
        const std::vector<std::string>& names = selection().catalog().names;
        return holding.tensor < std::ssize(names) ? qt(names[holding.tensor]) : QString();
    }

    void loadRanks() {
        m_grid->setRanks({}, {});
        const Topology topology = selection().summary().topology;
        m_loadingRanks = backend().send(RanksRequest{selection().checkpoint()}, [this, topology](RanksReply reply) {
            double total = 0;
            for (const RankLoad& load : reply.ranks)
                total += static_cast<double>(load.bytes);
            QString note = topologyText(topology);
            if (reply.ranks.size() > 1 && total > 0) {
                const auto fullest = std::ranges::max_element(reply.ranks, {}, &RankLoad::bytes);
                note += tr("  ·  rank %1 holds %2 × the mean")
                            .arg(fullest - reply.ranks.begin())
                            .arg(static_cast<double>(fullest->bytes) * static_cast<double>(reply.ranks.size()) / total,
                                 0, 'f', 2);
            }
            m_gridCard->setNote(note);
            m_grid->setRanks(topology, std::move(reply));
        });
    }

    void loadHoldings() {
        const int rank = selection().rank().value_or(0);
        m_grid->setSelected(rank);
        m_regions->setRank(selection().rank());
        m_rankCard->setTitle(tr("Rank %1").arg(rank));
        m_rankCard->setNote({});
        m_table->setPlaceholder({});
        m_table->setRowCount(0);
        m_loadingHoldings =
            backend().send(RankContentsRequest{selection().checkpoint(), rank}, [this](RankContentsReply reply) {
                m_holdings = std::move(reply.holdings);
                m_table->setRowCount(m_holdings.size());
                m_table->setPlaceholder(tr("This rank saved no tensor."));
                m_rankCard->setNote(tr("has parts of %1").arg(countedText(reply.tensorCount, "tensor")) +
                                    (reply.tensorCount > std::ssize(m_holdings)
                                         ? tr("; the largest %1 are listed").arg(countText(std::ssize(m_holdings)))
                                         : ""));
            });
    }

    void loadPieces() {
        m_tensorCard->setTitle(qt(selection().tensor()));
        m_loadingPieces = {};
        m_tensor = {};
        showRegions();
        if (selection().tensor().empty())
            return;
        m_loadingPieces = backend().send(
            TensorPiecesRequest{selection().checkpoint(), selection().tensor()},
            [this](TensorPiecesReply reply) {
                m_tensor = std::move(reply);
                showRegions();
            },
            [this](const QString& error) { m_tensorCard->setNote(error); });
    }

    void showLegend() {
        const RanksReply& ranks = m_grid->ranks();
        if (!m_grid->roomy() && !ranks.ranks.empty()) {
            const auto [least, greatest] = std::ranges::minmax_element(ranks.ranks, {}, &RankLoad::bytes);
            m_legend->setKeys({}, {bytesText(least->bytes), bytesText(greatest->bytes)});
            return;
        }
        std::vector<Legend::Key> keys;
        for (const std::string& role : ranks.roles)
            keys.push_back({qt(role), roleColour(role)});
        keys.push_back({tr("headers, padding and unused"), theme().border});
        m_legend->setKeys(std::move(keys));
    }

    void showRegions() {
        const TensorInfo& tensor = m_tensor.tensor;
        m_role->clear();
        for (const RoleInfo& role : tensor.roles)
            m_role->addItem(qt(role.role));
        m_role->setCurrentText(qt(tensor.source));
        m_role->setCurrentText(qt(selection().role()));
        if (tensor.roles.empty()) {
            m_regions->setPieces({}, {}, 0);
            m_tensorCard->setNote({});
            return;
        }
        const RoleInfo& role = tensor.roles[m_role->currentIndex()];
        const QSignalBlocker quiet(m_replica);
        m_replica->setRange(1, static_cast<int>(role.replicas));
        m_replica->setSuffix(tr(" of %1").arg(role.replicas));
        m_replica->setVisible(role.replicas > 1);

        std::vector<PieceInfo> pieces;
        std::ranges::copy_if(m_tensor.pieces, std::back_inserter(pieces),
                             [&](const PieceInfo& piece) { return piece.role == role.role; });
        QStringList facts{
            shapeText(tensor.shape),
            countedText(std::ranges::count(pieces, m_replica->value() - 1, &PieceInfo::replica), "piece")};
        if (tensor.shape.size() > 2)
            facts << tr("leading axes are drawn as rows");
        if (!tensor.aliases.empty())
            facts << tr("tied to %1").arg(qt(joinFirst(tensor.aliases, 2)));
        if (!m_tensor.complete)
            facts << tr("too many regions to draw them all");
        m_tensorCard->setNote(facts.join("  ·  "));
        m_picked->setText(tr("Click a region to find its file."));
        m_regions->setPieces(tensor.shape, std::move(pieces), m_replica->value() - 1);
    }

    void pickRegion(QPointF point) {
        if (const PieceInfo* piece = m_regions->pieceAt(point)) {
            m_picked->setText(pieceLines(*piece).mid(2).join("  ·  "));
            selection().setRank(piece->rank);
        }
    }

    RankGrid* m_grid = new RankGrid;
    Legend* m_legend = new Legend;
    Card* m_gridCard = named("grid_card", new Card(tr("Ranks"), {{m_grid, 1}, m_legend}));
    TableView* m_table = makeHoldingTable();
    Card* m_rankCard = new Card({}, {m_table});
    RegionView* m_regions = new RegionView;
    QLabel* m_picked = named("picked_region", new ElidedLabel("muted"));
    Card* m_tensorCard = named("tensor_card", new Card({}, {{m_regions, 1}, m_picked}));
    QComboBox* m_role = makeChoice("role", {}, [this](int at) { selection().setRole(m_tensor.tensor.roles[at].role); });
    QSpinBox* m_replica = named("replica", new QSpinBox);

    std::vector<Holding> m_holdings;
    TensorPiecesReply m_tensor;
    Pending m_loadingRanks, m_loadingHoldings, m_loadingPieces;
};

} // namespace

Page* makePartitionsPage(Workspace& workspace) {
    return new PartitionsPage(workspace);
}

} // namespace shardscope
