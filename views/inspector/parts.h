#pragma once

// Several views of a checkpoint share these words, colours and small widgets.

#include "engine/messages/maps.h"
#include "views/common/widgets.h"

namespace shardscope {

class Workspace;

Index elementCount(const std::vector<Index>& shape);
std::vector<Index> indexOfElement(Index element, const std::vector<Index>& shape);
/// Negative positions count from the end. Returns nothing for an index outside the shape.
std::optional<Index> elementAt(const std::vector<Index>& index, const std::vector<Index>& shape);

/// Returns a text such as "37 × 12", or "scalar".
QString shapeText(const std::vector<Index>& shape);
/// Returns a text such as "[3, 7]".
QString indexText(const std::vector<Index>& index);
/// Returns a text such as "1 file" or "2,000 files".
QString countedText(Index count, std::string_view noun);
/// Returns a text such as "4 data × 2 tensor", without degrees of 1.
QString topologyText(const Topology& topology);
QString leafText(const std::string& path);
/// Shortens a value of a reply to fit a cell.
QString jsonText(const Json& value);
/// Says which elements a piece holds: a range of the flattened tensor, or rows and columns.
QString elementsText(const PieceInfo& piece);
/// Says where the piece lies in its file.
QString byteRangeText(const PieceInfo& piece);
QStringList pieceLines(const PieceInfo& piece);

/// Returns the first error about NaN or Inf, or null.
const Finding* nonFiniteErrorIn(const std::vector<Finding>& findings);

QColor roleColour(std::string_view role);
QColor colourOf(ByteUse use);
/// Draws stripes over an area, so that colour is not its only mark.
void hatch(QPainter& painter, const QRectF& area, const QColor& colour, Qt::BrushStyle style = Qt::BDiagPattern);

/// One line of keys to a picture's colours.
class Legend : public QWidget {
public:
    struct Key {
        QString text;
        QColor colour;
        Qt::BrushStyle hatching = Qt::NoBrush;
    };

    Legend();
    /// With two labels, the sequential scale between them comes first.
    void setKeys(std::vector<Key> keys, QStringList scale = {});
    QStringList texts() const;

protected:
    void paintEvent(QPaintEvent* event) override;

private:
    std::vector<Key> m_keys;
    QStringList m_scale;
};

/// Findings with their advice. A click on one lands on its elements, or else its tensor or rank.
class FindingList : public QScrollArea {
public:
    FindingList(Workspace& workspace, int maxHeight);
    /// Findings about another checkpoint than the open one lead nowhere.
    void setLinked(bool linked) { m_linked = linked; }
    /// `allClear` is shown if there are none.
    void setFindings(const std::vector<Finding>& findings, const QString& allClear = {});

protected:
    void resizeEvent(QResizeEvent* event) override;

private:
    void fitHeight();

    Workspace& m_workspace;
    QBoxLayout* m_list;
    int m_maxHeight;
    bool m_linked = true;
};

} // namespace shardscope
