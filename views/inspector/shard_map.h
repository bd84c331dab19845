#pragma once

#include "views/common/zoom_view.h"
#include "views/inspector/map_colours.h"

#include <QHash>
#include <QStaticText>

namespace shardscope {

/// Draws rows of files, cut into pieces. Its world is bytes by rows. While it is zoomed it stretches the strips that it
/// has, until finer ones arrive.
class ShardMap : public ZoomView {
public:
    explicit ShardMap(std::function<const CatalogReply&()> catalog);

    /// Forgets all strips. The view stays if the rows have the same extent.
    void setRows(ShardRowsReply rows);
    const ShardRowsReply& rows() const { return m_rows; }
    void setMessage(const QString& text);
    /// Returns the request for the strips that the present view needs. The caller fills in its checkpoint.
    ShardMapRequest wanted() const;
    /// The first strips stay, as a backdrop for those that follow.
    void addStrips(ShardMapReply strips);
    const ShardMapReply& finestStrips() const { return m_detail.strips.empty() ? m_backdrop : m_detail; }
    /// Returns the row that is drawn at that height, which may stand for several.
    int rowShownAt(double y) const;

    void setColours(MapColours colours);
    /// The pieces are outlined however small they are.
    void setSelection(std::optional<int> tensor, std::span<const PieceInfo> pieces);
    void setAlarms(std::span<const PieceInfo> pieces);
    void setHovered(const std::optional<PieceInfo>& piece);
    void setRank(std::optional<int> rank);
    void zoomTo(const PieceInfo& piece);

protected:
    void paintEvent(QPaintEvent* event) override;

private:
    /// A strip's place on screen.
    struct Line {
        const MapStrip* strip;
        const MapStrip* backdrop;
        int firstRow;
        QRectF bar;
    };

    double pitch() const { return plotArea().height() / view().height(); }
    QRectF barOf(double row, double rows = 1) const;
    QRectF areaOf(const QRectF& bar, double begin, double end) const;
    std::vector<Line> visibleLines() const;
    void drawBars(QPainter& painter, const std::vector<Line>& lines);
    void drawSegments(QPainter& painter, const Line& line);
    void drawName(QPainter& painter, const QRectF& area, int tensor, QRgb ground);
    void drawRoles(QPainter& painter, const Line& line) const;
    void drawFiles(QPainter& painter, const Line& line) const;
    void drawMarks(QPainter& painter, const std::vector<QRectF>& marks, const QColor& colour, bool filled) const;
    void drawGutter(QPainter& painter) const;

    std::function<const CatalogReply&()> m_catalog;
    ShardRowsReply m_rows;
    QString m_message;
    ShardMapReply m_backdrop;
    ShardMapReply m_detail;
    MapColours m_colours;
    std::optional<int> m_tensor;
    std::optional<int> m_rank;
    // The rectangles are in world coordinates.
    std::vector<QRectF> m_selected;
    std::vector<QRectF> m_alarms;
    std::vector<QRectF> m_hovered;
    QImage m_canvas;
    /// This caches ever shorter endings of a tensor's name, laid out once for each direction.
    QHash<std::pair<int, bool>, QList<QStaticText>> m_names;
};

} // namespace shardscope
