#pragma once

// These requests and replies draw one tensor, down to one element: tiles, picks and searches.

#include "engine/messages/analysis.h"

namespace shardscope {

/// The numbers to look at.
struct QuantityRef {
    CheckpointRef checkpoint;
    std::string tensor;
    /// This names the quantity: a role or one of `quantity_name`. An empty name selects the most exact weights.
    std::string signal;
    /// This selects one replica of a role, such as one rank's worker error.
    std::optional<Index> replica;
    /// The same quantity of this checkpoint is subtracted.
    std::optional<CheckpointRef> baseline;
    SHARDSCOPE_FIELDS(checkpoint, tensor, signal, replica, baseline)
    bool operator==(const QuantityRef&) const = default;
};

/// These bits of TileReply::flags say what else a cell's elements hold.
namespace cell_flag {
inline constexpr std::uint8_t nan = 1;
inline constexpr std::uint8_t infinity = 2;
/// A missing or damaged shard holds some of them.
inline constexpr std::uint8_t lost = 4;
} // namespace cell_flag

inline constexpr Index maxTileCells = Index{1} << 21;

struct TileReply {
    std::string signal;
    std::vector<Index> shape;
    /// These give the size of the entire matrix, and the part of it that the cells cover.
    Index matrixRows = 0;
    Index matrixColumns = 0;
    Index rowBegin = 0;
    Index rowEnd = 0;
    Index columnBegin = 0;
    Index columnEnd = 0;
    /// Cell (y, x) starts at row rowBegin + y x rowsPerCell; the last cell of each direction may be smaller.
    Index rowsPerCell = 1;
    Index columnsPerCell = 1;
    Index height = 0;
    Index width = 0;
    /// This is false if only some rows were read, so that an outlier may be absent.
    bool exact = true;
    /// The range covers the finite values in all cells, and is 0 if there are none.
    double min = 0;
    double max = 0;
    /// Each is base64 of height x width little-endian numbers, row by row. `lows` and `highs` are float32: the least
    /// and the greatest finite value of each cell, or NaN if it has none. `flags` are bytes. `ranks` are int32: the
    /// rank that holds the cell's first element, or -1; a shard border lies between neighbours that differ.
    std::string lows;
    std::string highs;
    std::string flags;
    std::string ranks;
    SHARDSCOPE_FIELDS(signal, shape, matrixRows, matrixColumns, rowBegin, rowEnd, columnBegin, columnEnd, rowsPerCell,
                      columnsPerCell, height, width, exact, min, max, lows, highs, flags, ranks)
};

/// A heatmap of two axes of a tensor. A vector is a matrix of one row, and a scalar one of one element.
struct TileRequest {
    static constexpr std::string_view operation = "tile";
    using Reply = TileReply;
    QuantityRef values;
    /// The axes are the last two by default. The row axis comes before the column axis.
    std::optional<int> rowAxis;
    std::optional<int> columnAxis;
    /// The position has an index for every axis, or is empty for zeros. Those of the two axes above are ignored.
    std::vector<Index> position;
    /// The ranges are clipped to the matrix, and reach its end by default.
    Index rowBegin = 0;
    std::optional<Index> rowEnd;
    Index columnBegin = 0;
    std::optional<Index> columnEnd;
    /// These limit the cells, to at most maxTileCells in all. There are never more cells than elements.
    Index height = 512;
    Index width = 512;
    /// A preview answers at once, from a few million elements.
    bool preview = false;
    SHARDSCOPE_FIELDS(values, rowAxis, columnAxis, position, rowBegin, rowEnd, columnBegin, columnEnd, height, width,
                      preview)
};

/// One replica of one role, or a derived quantity, which has no place in a file.
struct PickedValue {
    std::string signal;
    Index replica = 0;
    std::string dtype;
    /// The value is null if it cannot be read, and then `error` says why. Integers are exact.
    Json value;
    std::string error;
    std::optional<int> rank;
    std::string file;
    std::optional<Index> byteOffset;
    SHARDSCOPE_FIELDS(signal, replica, dtype, value, error, rank, file, byteOffset)
};

struct PickReply {
    std::string tensor;
    std::vector<Index> index;
    /// The element counts in the flattened tensor.
    Index element = 0;
    /// A tile of the same QuantityRef shows this value there. It is null if it cannot be read.
    Json shown;
    /// Every quantity of the tensor is listed, with at most 16 replicas of each and the one that was asked for.
    std::vector<PickedValue> values;
    SHARDSCOPE_FIELDS(tensor, index, element, shown, values)
};

struct PickRequest {
    static constexpr std::string_view operation = "pick";
    using Reply = PickReply;
    QuantityRef values;
    /// The index has a number for each axis. If it is empty, `element` counts in the flattened tensor.
    std::vector<Index> index;
    Index element = 0;
    SHARDSCOPE_FIELDS(values, index, element)
};

/// Largest is by magnitude. Like Min and Max it looks at finite values only, and gives the first of equals.
SHARDSCOPE_ENUM(SearchGoal, NextNonFinite, Largest, Min, Max);

struct SearchReply {
    /// The element counts in the flattened tensor, and is absent if none was found.
    std::optional<Index> element;
    std::vector<Index> index;
    double value = 0;
    /// The search passed the end and went on from the start.
    bool wrapped = false;
    SHARDSCOPE_FIELDS(element, index, value, wrapped)
};

struct SearchRequest {
    static constexpr std::string_view operation = "search";
    using Reply = SearchReply;
    QuantityRef values;
    SearchGoal goal = SearchGoal::NextNonFinite;
    /// NextNonFinite starts after this flat element.
    std::optional<Index> after;
    SHARDSCOPE_FIELDS(values, goal, after)
};

} // namespace shardscope
