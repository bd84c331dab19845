#include "views/common/table.h"
#include "views/common/theme.h"
#include "views/inspector/inspector.h"
#include "views/inspector/shard_map.h"

#include <QComboBox>

namespace shardscope {
namespace {

enum class Colouring { Layer, Role, Type, Group, Rms, Largest, NonFinite };

class ShardsPage : public CheckpointPage {
public:
    explicit ShardsPage(Workspace& workspace) : CheckpointPage(workspace, "shards", tr("Shards")) {
        m_colouring = makeChoice("colouring",
                                 {tr("Layer"), tr("Role"), tr("Data type"), tr("Parameter group"), tr("RMS"),
                                  tr("Largest value"), tr("NaN and Inf")},
                                 [this](int) { recolour(); });
        m_mapCard->addControls({makeLabel(tr("Colour by"), "muted"), m_colouring, zoomButtons(*m_map)});
        setLayout(column({m_findingsCard, {makeSplitter(Qt::Vertical, {{m_mapCard, 72}, {m_piecesCard, 28}}), 1}}));

        setFocusProxy(m_map);
        m_map->onViewChanged = [this] { loadStrips(); };
        m_map->onHover = [this](std::optional<QPointF> point) { hover(point); };
        const auto selectAt = [this](QPointF point, bool zoom) {
            probe(point, m_clicking, [this, zoom](const std::optional<PieceInfo>& piece) {
                if (piece)
                    select(*piece);
                if (piece && zoom)
                    m_map->zoomTo(*piece);
            });
        };
        m_map->onClick = [selectAt](QPointF point) { selectAt(point, false); };
        m_map->onDoubleClick = [selectAt](QPointF point) { selectAt(point, true); };
        m_table->onPicked = [this](int row) {
            select(m_pieces[row]);
            m_map->setHovered(m_pieces[row]);
        };
        m_table->onOpened = [this](int row) { m_map->zoomTo(m_pieces[row]); };
    }

    QWidget* picture() override { return m_mapCard; }
    Table table() const override { return m_table->table(); }

protected:
    void refresh(Selection::Changes changes) override {
        if (changes & Selection::Checkpoint)
            loadRows();
        if (changes & Selection::Tensor)
            loadPieces();
        if (changes & Selection::Findings) {
            const std::vector<Finding>& findings = selection().findings();
            const bool refused = std::ranges::count(findings, Severity::Error, &Finding::severity) > 0;
            m_findingsCard->setVisible(!findings.empty());
            const bool diverged = selection().summary().whole && nonFiniteErrorIn(findings);
            m_findingsCard->setTitle(diverged  ? tr("This checkpoint holds NaN or Inf")
                                     : refused ? tr("This checkpoint is not whole")
                                               : tr("Findings"));
            m_findingsCard->setNote(diverged ? tr("Training cannot go on from it.")
                                    : refused
                                        ? tr("You can still look at it. Merge says whether its weights can be saved.")
                                        : QString());
            m_findings->setFindings(findings);
        }
        m_map->setRank(selection().rank());
    }

    void themeChanged() override { recolour(); }

private:
    TableView* makePieceTable() {
        return new TableView(
            "pieces",
            {{tr("Role"), 130, Column::Left,
              [this](int row) {
                  return Cell{.text = qt(m_pieces[row].role), .swatch = roleColour(m_pieces[row].role)};
              }},
             {tr("Type"), 90, Column::Left, [this](int row) { return Cell{qt(m_pieces[row].dtype)}; }},
             {tr("Rank"), 64, Column::Right, [this](int row) { return countCell(m_pieces[row].rank); }},
             {tr("File"), 0, Column::Left,
              [this](int row) {
                  return Cell{.text = qt(m_pieces[row].file),
                              .tone = m_pieces[row].status == "ok" ? std::nullopt : std::optional(Tone::Bad)};
              }},
             {tr("Elements"), 230, Column::Right, [this](int row) { return Cell{elementsText(m_pieces[row])}; },
              tr("The first and last of the flattened tensor, or slices of its rows and columns")},
             {tr("Bytes in the file"), 210, Column::Right,
              [this](int row) { return Cell{byteRangeText(m_pieces[row])}; }},
             {tr("Size"), 96, Column::Right,
              [this](int row) { return bytesCell(m_pieces[row].end - m_pieces[row].begin); }}});
    }

    void loadRows() {
        for (Pending* pending : {&m_loadingRows, &m_loadingStrips, &m_measuring, &m_hovering, &m_clicking})
            *pending = {};
        m_measures.reset();
        m_map->setRows({});
        m_map->setMessage(tr("Reading the headers…"));
        if (!selection().hasCheckpoint())
            return;
        m_loadingRows = backend().send(
            ShardRowsRequest{selection().checkpoint()},
            [this](ShardRowsReply rows) {
                m_mapCard->setTitle(rows.rows.empty() || rows.rows.front().file.empty() ? tr("Files by rank")
                                                                                        : tr("Files"));
                m_map->setRows(std::move(rows));
                recolour();
                if (!m_loadingStrips.active())
                    loadStrips();
            },
            [this](const QString& error) { m_map->setMessage(error); });
    }

    void loadStrips() {
        // Requests go one at a time. Cancelling at every turn of the wheel would leave the map coarse until it rests.
        m_viewMoved = m_loadingStrips.active();
        if (m_viewMoved || m_map->rows().rows.empty() || !selection().hasCheckpoint())
            return;
        ShardMapRequest request = m_map->wanted();
        request.checkpoint = selection().checkpoint();
        m_loadingStrips = backend().send(request, [this](ShardMapReply strips) {
            m_mapCard->setNote(
                strips.rowsPerStrip > 1
                    ? tr("Each line shows one of %1 rows; zoom in to see them all.").arg(strips.rowsPerStrip)
                    : tr("To scale. Scroll to zoom, drag to move, click to select."));
            m_map->addStrips(std::move(strips));
            if (m_viewMoved)
                loadStrips();
        });
    }

    void loadPieces() {
        const auto show = [this](std::vector<PieceInfo> pieces, const QString& note) {
            m_pieces = std::move(pieces);
            m_table->setRowCount(m_pieces.size());
            m_map->setSelection(selection().tensorNumber(), m_pieces);
            m_piecesCard->setNote(note);
        };
        m_loadingPieces = {};
        m_piecesCard->setTitle(qt(selection().tensor()));
        show({}, {});
        if (selection().tensor().empty())
            return;
        m_loadingPieces = backend().send(
            TensorPiecesRequest{selection().checkpoint(), selection().tensor()},
            [show](TensorPiecesReply reply) {
                QSet<int> ranks;
                for (const PieceInfo& piece : reply.pieces)
                    ranks << piece.rank;
                const QString note =
                    shapeText(reply.tensor.shape) + "  ·  " + (reply.complete ? "" : tr("the first ")) +
                    tr("%1 on %2")
                        .arg(countedText(std::ssize(reply.pieces), "piece"), countedText(ranks.size(), "rank"));
                show(std::move(reply.pieces), note);
            },
            [show](const QString& error) { show({}, error); });
    }

    void recolour() {
        const auto colouring = static_cast<Colouring>(m_colouring->currentIndex());
        const std::vector<ContentKind>& kinds = m_map->rows().kinds;
        MapColours colours = MapColours::plain();
        m_map->setAlarms({});
        if (colouring < Colouring::Rms) {
            m_measuring = {};
            colours = colouring == Colouring::Layer  ? MapColours::byLayer(selection().catalog())
                      : colouring == Colouring::Role ? MapColours::byRole(kinds)
                      : colouring == Colouring::Type ? MapColours::byType(kinds)
                                                     : MapColours::byGroup(selection().catalog());
        } else if (!m_measures) {
            colours.keys.push_back({tr("Reading every value…")});
            if (!m_measuring.active() && selection().hasCheckpoint())
                m_measuring = backend().send(MeasuresRequest{selection().checkpoint()}, [this](MeasuresReply measures) {
                    m_measures = std::move(measures);
                    recolour();
                });
        } else {
            if (colouring != Colouring::NonFinite)
                colours = MapColours::byMeasure(
                    kinds, *m_measures, colouring == Colouring::Rms ? &RoleMeasures::rms : &RoleMeasures::largest);
            m_map->setAlarms(m_measures->nonFinite);
            if (m_measures->nonFiniteValues > 0)
                colours.keys.insert(
                    colours.keys.begin(),
                    {tr("holds NaN or Inf (%1 in all)").arg(countText(m_measures->nonFiniteValues)), theme().nan});
            else if (colouring == Colouring::NonFinite)
                colours.keys.push_back({tr("No NaN or Inf in the first copy of any readable tensor")});
        }
        std::vector<Legend::Key> keys = colours.keys;
        if (std::ranges::any_of(m_map->rows().rows, [](const MapRow& row) { return row.status != "ok"; }))
            keys.push_back({tr("missing or damaged"), theme().bad, Qt::DiagCrossPattern});
        keys.push_back({tr("padding"), colourOf(ByteUse::Padding), Qt::BDiagPattern});
        keys.push_back({tr("unused storage"), colourOf(ByteUse::Unused), Qt::Dense7Pattern});
        keys.push_back({tr("headers"), colourOf(ByteUse::Header)});
        m_legend->setKeys(std::move(keys), colours.scale);
        m_map->setColours(std::move(colours));
    }

    void probe(QPointF point, Pending& pending, std::function<void(const std::optional<PieceInfo>&)> onPiece) {
        if (m_map->rows().rows.empty())
            return;
        pending = backend().send(
            PieceAtRequest{selection().checkpoint(), m_map->rowShownAt(point.y()), static_cast<Index>(point.x())},
            [onPiece = std::move(onPiece)](const PieceAtReply& reply) { onPiece(reply.piece); });
    }

    void hover(std::optional<QPointF> point) {
        const auto show = [this, point](const std::optional<PieceInfo>& piece) {
            m_map->setHovered(piece);
            showToolTip(m_map, m_map->toPixel(point.value_or(QPointF())), piece ? pieceLines(*piece) : QStringList());
        };
        m_hovering = {};
        if (point)
            probe(*point, m_hovering, show);
        else
            show({});
    }

    /// The piece is copied, because selecting another tensor replaces the pieces.
    void select(PieceInfo chosen) {
        selection().setRank(chosen.rank);
        if (chosen.use == ByteUse::Tensor)
            selection().setElement(chosen.tensor, chosen.role, {});
    }

    ShardMap* m_map = new ShardMap([this]() -> const CatalogReply& { return selection().catalog(); });
    Legend* m_legend = named("legend", new Legend);
    QComboBox* m_colouring;
    TableView* m_table = makePieceTable();
    FindingList* m_findings = new FindingList(workspace(), 190);
    Card* m_findingsCard = new Card({}, {m_findings});
    Card* m_mapCard = new Card(tr("Files by rank"), {{m_map, 1}, m_legend});
    Card* m_piecesCard = new Card({}, {m_table});

    std::vector<PieceInfo> m_pieces;
    std::optional<MeasuresReply> m_measures;
    bool m_viewMoved = false;
    Pending m_loadingRows, m_loadingStrips, m_loadingPieces, m_measuring, m_hovering, m_clicking;
};

} // namespace

Page* makeShardsPage(Workspace& workspace) {
    return new ShardsPage(workspace);
}

} // namespace shardscope
