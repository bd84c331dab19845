#pragma once

#include "engine/messages/tensor.h"
#include "views/common/zoom_view.h"

#include <QImage>

namespace shardscope {

/// Maps values to colours. A linear scale that has zero inside it diverges from there.
struct ColourScale {
    /// A logarithmic scale shows magnitudes, so both ends are above zero.
    bool logarithmic = false;
    double low = 0;
    double high = 1;

    bool diverges() const { return !logarithmic && low < 0 && high > 0; }
    /// Returns a number from 0 to 1.
    double fractionOf(double value) const;
    QRgb colourAt(double fraction) const;
    bool operator==(const ColourScale&) const = default;
};

/// Two axes of a tensor; its world is columns by rows. A cell of many elements shows the one of greatest magnitude, so
/// that no outlier averages away.
class Heatmap : public ZoomView {
public:
    struct Tile {
        /// The reply's encoded cells are removed.
        TileReply reply;
        /// A cell without a finite value has NaN.
        std::vector<float> values;
        QByteArray flags;
        QImage image;
        // The borders are in world coordinates.
        QList<QLineF> borders;
        std::vector<std::pair<int, QRectF>> owners;
        std::vector<QRectF> alarms;
        std::optional<QRectF> peak;

        QRectF area() const;
        QRectF cellArea(Index cell) const;
        std::optional<Index> cellAt(QPointF point) const;
    };

    Heatmap();

    /// Forgets its tiles, and shows `message` until there is one.
    void clear(const QString& message);
    /// Returns the request for the present view. The caller fills in its values and axes.
    TileRequest wanted() const;
    /// Tells whether the exact picture of the entire matrix is on screen, at the resolution that it needs.
    bool showsAllExactly() const;
    /// A tile of the entire matrix stays as a backdrop. Throws Error if the cells do not match their count.
    void addTile(TileReply reply);
    /// Returns the finest tile, or null.
    const Tile* tile() const { return m_detail ? &*m_detail : m_backdrop ? &*m_backdrop : nullptr; }

    void setScale(const ColourScale& scale);
    const ColourScale& scale() const { return m_scale; }
    void recolour();
    void setBordersShown(bool shown);
    /// The point is an element's column and row.
    void setPicked(std::optional<QPointF> cell);

protected:
    void paintEvent(QPaintEvent* event) override;

private:
    void colour(Tile& tile) const;
    void drawCells(QPainter& painter, const Tile& tile) const;
    void drawValues(QPainter& painter, const Tile& tile) const;
    void drawOwners(QPainter& painter, const Tile& tile) const;
    void drawRing(QPainter& painter, const QRectF& area, const QColor& colour) const;
    void drawColourBar(QPainter& painter) const;

    QString m_message;
    std::optional<Tile> m_backdrop;
    std::optional<Tile> m_detail;
    ColourScale m_scale;
    bool m_bordersShown = true;
    std::optional<QPointF> m_picked;
};

} // namespace shardscope
