#pragma once

// The tensor view has these parts around its heatmap.

#include "views/inspector/heatmap.h"

class QSpinBox;

namespace shardscope {

class Plot;

/// Counts are on a log axis, so that a bin of one value shows. Dragging across it picks a range of values.
class HistogramView : public QWidget {
public:
    explicit HistogramView(std::function<void(double low, double high)> onRange);
    /// What lies outside the scale is greyed.
    void setHistogram(const Histogram& histogram, const ColourScale& scale);

private:
    Plot* m_plot;
};

/// Picks the two axes that are drawn, and a position along the others. It hides itself for fewer than three axes.
class SliceBar : public QWidget {
public:
    explicit SliceBar(std::function<void()> onChanged);

    void setShape(const std::vector<Index>& shape);
    /// The width counts columns, and the height rows.
    QSizeF matrixSize() const;
    void describeIn(TileRequest& request) const;
    /// Returns the index of the element at a column and row.
    std::vector<Index> indexAt(QPointF cell) const;
    /// Returns nothing if the element lies in another slice.
    std::optional<QPointF> cellOf(const std::vector<Index>& index) const;
    void moveTo(const std::vector<Index>& index);

private:
    void showAxes();

    std::function<void()> m_onChanged;
    std::vector<Index> m_shape;
    /// An axis is negative if the tensor has too few.
    int m_rowAxis = -2;
    int m_columnAxis = -1;
    std::vector<QSpinBox*> m_positions;
};

} // namespace shardscope
