#include "engine/analysis/values/damage.h"
#include "engine/analysis/values/sweep.h"
#include "engine/analysis/values/tensor_explorer.h"
#include "engine/layout/overlap.h"
#include "engine/support/text.h"
#include "kernels/statistics.h"

#include <cmath>

namespace shardscope {
namespace {

constexpr Index previewElements = Index{1} << 22;

template <class T>
std::string base64Of(const std::vector<T>& values) {
    constexpr std::string_view digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    const auto bytes = std::as_bytes(std::span(values));
    std::string text(ceilDiv(std::ssize(bytes), 3) * 4, '=');
    for (std::size_t in = 0, out = 0; in < bytes.size(); in += 3, out += 4) {
        const std::size_t count = std::min<std::size_t>(3, bytes.size() - in);
        std::uint32_t group = 0;
        for (std::size_t i = 0; i < count; ++i)
            group |= std::to_integer<std::uint32_t>(bytes[in + i]) << (16 - 8 * i);
        for (std::size_t i = 0; i <= count; ++i)
            text[out + i] = digits[(group >> (18 - 6 * i)) & 63];
    }
    return text;
}

/// Two axes of a tensor. An axis that a vector or a scalar does not have is -1.
class Matrix {
public:
    Matrix(const Shape& shape, const TileRequest& request)
        : m_shape(shape), m_corner{request.position, Shape(shape.size(), 1)} {
        const int axes = static_cast<int>(shape.size());
        m_rowAxis = axes < 2 ? -1 : request.rowAxis.value_or(axes - 2);
        m_columnAxis = axes < 2 ? axes - 1 : request.columnAxis.value_or(axes - 1);
        if (axes >= 2 && (m_rowAxis < 0 || m_rowAxis >= m_columnAxis || m_columnAxis >= axes))
            refuse("the shape {} has no row axis {} before a column axis {}", formatShape(shape), m_rowAxis,
                   m_columnAxis);
        if (request.position.empty())
            m_corner.offset.assign(shape.size(), 0);
        bool inside = m_corner.offset.size() == shape.size();
        for (int axis = 0; inside && axis < axes; ++axis)
            inside = axis == m_rowAxis || axis == m_columnAxis ||
                     (m_corner.offset[axis] >= 0 && m_corner.offset[axis] < std::max<Index>(shape[axis], 1));
        if (!inside)
            refuse("the shape {} has no position {}", formatShape(shape), formatShape(request.position));
    }

    Range rows(const Box& box) const { return along(box, m_rowAxis); }
    Range columns(const Box& box) const { return along(box, m_columnAxis); }
    Box all() const { return fullBox(m_shape); }

    Box boxOf(Range rows, Range columns) const {
        Box box = m_corner;
        for (const auto& [axis, range] : {std::pair(m_rowAxis, rows), std::pair(m_columnAxis, columns)}) {
            if (axis >= 0) {
                box.offset[axis] = range.begin;
                box.size[axis] = range.size();
            }
        }
        return box;
    }

private:
    static Range along(const Box& box, int axis) {
        return axis < 0 ? Range{0, 1} : Range{box.offset[axis], box.offset[axis] + box.size[axis]};
    }

    const Shape& m_shape;
    Box m_corner;
    int m_rowAxis;
    int m_columnAxis;
};

/// Elements along one direction of a tile, and the cells that they fall in.
struct Ruler {
    Ruler(Range elements, Index mostCells)
        : range(elements), perCell(std::max<Index>(ceilDiv(range.size(), mostCells), 1)),
          cells(ceilDiv(range.size(), perCell)) {}

    Range elementsIn(Index cell) const {
        return intersect(range, {range.begin + cell * perCell, range.begin + (cell + 1) * perCell});
    }
    Range cellsOf(Range elements) const {
        return {(elements.begin - range.begin) / perCell, ceilDiv(elements.end - range.begin, perCell)};
    }

    Range range;
    Index perCell;
    Index cells;
};

/// Threads paint different cells.
class Canvas {
public:
    Canvas(TensorExplorer& explorer, const Matrix& matrix, const Ruler& rows, const Ruler& columns)
        : lows(rows.cells * columns.cells, INFINITY), highs(lows.size(), -INFINITY), flags(lows.size()),
          ranks(lows.size(), -1), m_explorer(explorer), m_matrix(matrix), m_columns(columns) {}

    /// `box` lies in the row of cells `y`.
    void paint(Index y, const Box& box, TensorExplorer::Reader& reader) {
        m_explorer.splitByDamage(box, [&](const Box& part, bool unreadable) {
            if (!unreadable && damageIn(m_explorer.whole(), [&] { reduce(y, part, reader.read(part)); }).empty())
                return;
            const Range cells = m_columns.cellsOf(m_matrix.columns(part));
            for (Index x = cells.begin; x < cells.end; ++x)
                flags[y * m_columns.cells + x] |= cell_flag::lost;
        });
    }

    /// `firstRow` is the first row of elements in the row of cells `y`.
    void markOwners(Index y, const Box& firstRow, OverlapFinder& overlaps) {
        const Quantity& quantity = m_explorer.quantity();
        if (quantity.content->replicas.empty())
            return markOwnersOfCodes(y, firstRow);
        overlaps.forEach(
            quantity.content->replicas[quantity.replica.value_or(0)], firstRow, [&](const Overlap& overlap) {
                const Range held = m_matrix.columns(overlap.box);
                for (Index x = ceilDiv(held.begin - m_columns.range.begin, m_columns.perCell);
                     x < m_columns.cellsOf(held).end; ++x)
                    ranks[y * m_columns.cells + x] = m_explorer.layout().files[overlap.piece.address.file].rank;
            });
    }

    std::vector<float> lows;
    std::vector<float> highs;
    std::vector<std::uint8_t> flags;
    std::vector<std::int32_t> ranks;

private:
    /// A quantized weight has no pieces of its own, and its codes may have another shape.
    void markOwnersOfCodes(Index y, const Box& firstRow) {
        const Quantity& quantity = m_explorer.quantity();
        const Index first = dot(firstRow.offset, contiguousStrides(m_explorer.shape()));
        const Index shift = m_matrix.columns(firstRow).begin - first;
        for (const auto& [rank, run] : ownersOf(m_explorer.layout(), *quantity.tensor, *quantity.content,
                                                {first, first + elementsOf(firstRow.size)}))
            for (Index x = ceilDiv(run.begin + shift - m_columns.range.begin, m_columns.perCell);
                 x < m_columns.cellsOf({run.begin + shift, run.end + shift}).end; ++x)
                ranks[y * m_columns.cells + x] = rank;
    }

    void reduce(Index y, const Box& box, std::span<const float> values) {
        const Range columns = m_matrix.columns(box);
        const Range cells = m_columns.cellsOf(columns);
        const bool allFinite = kernels::tally(values).nonFinite() == 0;
        for (Index x = cells.begin; x < cells.end; ++x) {
            const Range inCell = intersect(columns, m_columns.elementsIn(x));
            const Index cell = y * m_columns.cells + x;
            float low = lows[cell];
            float high = highs[cell];
            for (Index at = inCell.begin - columns.begin; at < std::ssize(values); at += columns.size()) {
                for (const float value : values.subspan(at, inCell.size())) {
                    if (allFinite || std::isfinite(value)) {
                        low = std::min(low, value);
                        high = std::max(high, value);
                    } else {
                        flags[cell] |= std::isnan(value) ? cell_flag::nan : cell_flag::infinity;
                    }
                }
            }
            lows[cell] = low;
            highs[cell] = high;
        }
    }

    TensorExplorer& m_explorer;
    const Matrix& m_matrix;
    const Ruler& m_columns;
};

void encode(Canvas& canvas, TileReply& reply) {
    if (const kernels::Tally lows = kernels::tally(canvas.lows); lows.finite() > 0) {
        reply.min = lows.min;
        reply.max = kernels::tally(canvas.highs).max;
    }
    std::ranges::replace(canvas.lows, INFINITY, NAN);
    std::ranges::replace(canvas.highs, -INFINITY, NAN);
    reply.lows = base64Of(canvas.lows);
    reply.highs = base64Of(canvas.highs);
    reply.flags = base64Of(canvas.flags);
    reply.ranks = base64Of(canvas.ranks);
}

} // namespace

TileReply drawTile(TensorExplorer& explorer, const TileRequest& request, Task& task) {
    if (request.height < 1 || request.width < 1 || request.width > maxTileCells / request.height)
        refuse("a tile has 1 to {} cells, not {} x {}", formatCount(maxTileCells), request.height, request.width);
    const Matrix matrix(explorer.shape(), request);
    const Range allRows = matrix.rows(matrix.all());
    const Range allColumns = matrix.columns(matrix.all());
    const bool empty = elementsOf(explorer.shape()) == 0;
    const Ruler rows(empty ? Range() : intersect(allRows, {request.rowBegin, request.rowEnd.value_or(allRows.end)}),
                     request.height);
    const Ruler columns(intersect(allColumns, {request.columnBegin, request.columnEnd.value_or(allColumns.end)}),
                        request.width);
    TileReply reply{
        explorer.quantity().name, explorer.shape(),  allRows.end,  allColumns.end,  rows.range.begin, rows.range.end,
        columns.range.begin,      columns.range.end, rows.perCell, columns.perCell, rows.cells,       columns.cells};
    if (rows.cells == 0 || columns.cells == 0)
        return reply;

    // A preview reads the first rows of each cell; where even one row is too long, the start of each cell's part of it.
    const Index affordable =
        request.preview ? std::max<Index>(previewElements / rows.cells, 1) : elementsOf(explorer.shape());
    const Index rowsRead = std::clamp<Index>(affordable / columns.range.size(), 1, rows.perCell);
    const bool cutsRows = columns.range.size() > std::max(affordable, chunkElements);
    const Index columnsRead =
        cutsRows ? std::clamp<Index>(affordable / columns.cells, 1, columns.perCell) : columns.perCell;
    reply.exact = rowsRead == rows.perCell && columnsRead == columns.perCell;

    const Index cellsPerStrip = columnsRead < columns.perCell ? 1 : std::max<Index>(chunkElements / columns.perCell, 1);
    const Index strips = ceilDiv(columns.cells, cellsPerStrip);
    const DType dtype = explorer.quantity().content->dtype;
    task.begin("Drawing", reply.exact ? bytesOf(dtype, rows.range.size() * columns.range.size()) : 0);
    Canvas canvas(explorer, matrix, rows, columns);
    auto readers = perWorker<TensorExplorer::Reader>(explorer);
    auto overlaps = perWorker<OverlapFinder>();
    parallelFor(rows.cells * strips, [&](Index item, int worker) {
        const Index y = item / strips;
        const Index left = columns.elementsIn(item % strips * cellsPerStrip).begin;
        const Range across = intersect(columns.range, {left, left + cellsPerStrip * columnsRead});
        const Index top = rows.elementsIn(y).begin;
        const Range down = intersect(rows.range, {top, top + rowsRead});
        canvas.markOwners(y, matrix.boxOf({top, top + 1}, across), overlaps[worker]);
        const Index rowStep = std::max<Index>(chunkElements / across.size(), 1);
        for (Index row = down.begin; row < down.end; row += rowStep) {
            for (Index column = across.begin; column < across.end; column += chunkElements) {
                const Box box = matrix.boxOf(intersect(down, {row, row + rowStep}),
                                             intersect(across, {column, column + chunkElements}));
                canvas.paint(y, box, readers[worker]);
                task.advance(bytesOf(dtype, elementsOf(box.size)));
            }
        }
    });
    encode(canvas, reply);
    return reply;
}

} // namespace shardscope
