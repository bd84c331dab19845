#pragma once

#include "engine/layout/layout_index.h"
#include "engine/messages/maps.h"

namespace shardscope {

/// A Layout arranged for drawing: its files in rows, and its tensors numbered in natural order. Threads share one.
class ShardMapIndex {
public:
    /// Bytes of one file that have one use.
    struct Span {
        Range bytes;
        ByteUse use = ByteUse::Tensor;
        LocatedPiece located;
    };

    /// Remembers the last few, so that zooming does not index a layout again.
    static std::shared_ptr<const ShardMapIndex> of(const std::shared_ptr<const Layout>& layout);
    /// With `numbering`, rows are always ranks and tensors have the numbers that their names have there.
    explicit ShardMapIndex(std::shared_ptr<const Layout> layout, const ShardMapIndex* numbering = nullptr);

    const Layout& layout() const { return *m_layout; }
    const PiecesByFile& pieces() const { return m_pieces; }
    /// Stray files count, so there may be more ranks than the topology has.
    int rankCount() const { return m_rankCount; }
    const std::vector<MapRow>& rows() const { return m_rows; }
    const std::vector<ContentKind>& kinds() const { return m_kinds; }
    /// The tensors are indexed by their numbers.
    const std::vector<const Tensor*>& tensors() const { return m_sorted; }
    int numberOf(const Tensor& tensor) const { return m_numbers[&tensor - m_layout->tensors.data()]; }
    /// Finds a tensor by name or alias, and refuses an unknown one.
    const Tensor& tensorNamed(std::string_view name) const;

    /// Returns a damaged row of the range, or else its longest.
    int rowToShow(Range rows) const;
    MapStrip strip(int row, Range bytes, int columns) const;
    std::optional<PieceInfo> pieceAt(int row, Index position) const;
    PieceInfo describe(const LocatedPiece& located) const;

private:
    struct Place {
        int row = 0;
        Range bytes;
    };

    void numberTensors(const ShardMapIndex* numbering);
    void arrangeFiles(bool alwaysByRank);
    Index drawnSize(FileId file, Index usualSize) const;
    int kindOf(const Content& content) const;
    /// Returns the spans in order, without gap or overlap.
    std::vector<Span> spansOf(FileId file) const;
    PieceInfo describe(FileId file, const Span& span) const;

    std::shared_ptr<const Layout> m_layout;
    PiecesByFile m_pieces;
    TensorsByName m_byName;
    std::vector<const Tensor*> m_sorted;
    std::vector<int> m_numbers;
    std::vector<std::pair<std::string_view, DType>> m_kindKeys;
    std::vector<ContentKind> m_kinds;
    int m_rankCount = 1;
    std::vector<MapRow> m_rows;
    std::vector<std::vector<FileId>> m_filesOfRow;
    std::vector<Place> m_places;
};

void forEachPieceOf(const Tensor& tensor, const Content& content,
                    const std::function<void(const LocatedPiece&)>& visit);
void worsen(std::string& status, const File& file);

} // namespace shardscope
