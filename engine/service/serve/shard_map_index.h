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
    /// Strays count, so it may be more than the topology's.
    int rankCount() const { return m_rankCount; }
    const std::vector<MapRow>& rows() const { return m_rows; }
    const std::vector<ContentKind>& kinds() const { return m_kinds; }
    /// By number.
    const std::vector<const Tensor*>& tensors() const { return m_sorted; }
    int numberOf(const Tensor& tensor) const { return m_numbers[&tensor - m_layout->tensors.data()]; }
    /// By name or alias; refuses an unknown one.
    const Tensor& tensorNamed(std::string_view name) const;

    /// A damaged row of the range, or else its longest.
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
    /// In order, without gap or overlap.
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

/// Calls `visit` with every piece of every replica.
void forEachPieceOf(const Tensor& tensor, const Content& content,
                    const std::function<void(const LocatedPiece&)>& visit);
/// Makes `status` that of the file, if it is worse.
void worsen(std::string& status, const File& file);

} // namespace shardscope
