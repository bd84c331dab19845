#pragma once

#include "views/common/zoom_view.h"
#include "views/inspector/parts.h"

namespace shardscope {

/// A cell for each rank: data ranks across, tensor ranks down, and a block for each pipeline stage.
class RankGrid : public QWidget {
public:
    RankGrid();

    void setRanks(const Topology& topology, RanksReply ranks);
    const RanksReply& ranks() const { return m_ranks; }
    void setSelected(std::optional<int> rank);
    QRectF cellOf(int rank) const;
    /// Tells whether cells have room for words and bars, rather than one colour.
    bool roomy() const { return m_cell.width() >= 76 && m_cell.height() >= 50; }

    /// A click or an arrow key calls this.
    std::function<void(int rank)> onPicked;
    std::function<void()> onArranged;

protected:
    void paintEvent(QPaintEvent* event) override;
    void resizeEvent(QResizeEvent*) override { arrange(); }
    void mousePressEvent(QMouseEvent* event) override;
    void keyPressEvent(QKeyEvent* event) override;
    bool event(QEvent* event) override;

private:
    int count() const { return std::min(m_topology.ranks(), static_cast<int>(m_ranks.ranks.size())); }
    void arrange();
    std::optional<int> rankAt(QPointF point) const;
    void drawCell(QPainter& painter, int rank, double least, double greatest) const;
    void drawLabels(QPainter& painter) const;

    Topology m_topology;
    RanksReply m_ranks;
    std::optional<int> m_selected;
    /// Many data ranks wrap into lines of this many.
    int m_columns = 1;
    QPointF m_origin;
    QSizeF m_cell;
    double m_stageHeight = 0;
};

/// A tensor as a matrix, with each piece drawn where its elements are. Its world is columns by rows.
class RegionView : public ZoomView {
public:
    RegionView();

    /// `pieces` are those of one role; those of `replica` are drawn, and the others are named on them.
    void setPieces(const std::vector<Index>& shape, std::vector<PieceInfo> pieces, int replica);
    void setRank(std::optional<int> rank);
    const PieceInfo* pieceAt(QPointF point) const;

protected:
    void paintEvent(QPaintEvent* event) override;

private:
    void drawPiece(QPainter& painter, const PieceInfo& piece) const;

    std::vector<PieceInfo> m_pieces;
    /// This maps a piece's first and last element to the ranks that hold the same elements in other replicas.
    std::map<std::pair<Index, Index>, QList<int>> m_copies;
    std::optional<int> m_rank;
};

} // namespace shardscope
