#pragma once

// These requests and replies picture where things are: in folders, in files, on ranks, and between ranks.

#include "engine/messages/jobs.h"

namespace shardscope {

/// A series is a folder of several checkpoints. A config is a JSON file that belongs to no checkpoint. Runs is a folder
/// of several runs.
SHARDSCOPE_ENUM(PathKind, Checkpoint, Series, Run, Config, Runs);

struct IdentifyReply {
    /// The path is absolute.
    std::string path;
    PathKind kind = PathKind::Checkpoint;
    /// This folder holds the checkpoint's other steps, or the run's checkpoints. It is empty if there are none.
    std::string series;
    SHARDSCOPE_FIELDS(path, kind, series)
};

/// Goes by file names alone. A leading `~` is the home folder.
struct IdentifyRequest {
    static constexpr std::string_view operation = "identify";
    using Reply = IdentifyReply;
    std::string path;
    SHARDSCOPE_FIELDS(path)
};

struct ListFolderReply {
    std::string path;
    /// The folders are in natural order, without hidden ones.
    std::vector<std::string> folders;
    std::vector<std::string> files;
    /// This is false if the folder has too many entries to list.
    bool complete = true;
    SHARDSCOPE_FIELDS(path, folders, files, complete)
};

struct ListFolderRequest {
    static constexpr std::string_view operation = "list_folder";
    using Reply = ListFolderReply;
    std::string path;
    SHARDSCOPE_FIELDS(path)
};

/// Each list has one entry for each tensor, in natural order of names. A tensor's place in that order is its number in
/// the replies below.
struct CatalogReply {
    Index total = 0;
    std::vector<std::string> names;
    std::vector<std::vector<Index>> shapes;
    /// Tensors whose names agree up to their first number, or else their last dot, share a layer.
    std::vector<int> layers;
    /// Each entry is the optimizer's parameter group, or -1.
    std::vector<int> groups;
    /// An entry is 1 if a missing or damaged file holds a part of the tensor.
    std::vector<int> lost;
    /// Edits that are not written yet have changed the tensors of these numbers.
    std::vector<Index> edited;
    SHARDSCOPE_FIELDS(total, names, shapes, layers, groups, lost, edited)
};

struct CatalogRequest {
    static constexpr std::string_view operation = "catalog";
    using Reply = CatalogReply;
    CheckpointRef checkpoint;
    Index first = 0;
    Index limit = 50'000;
    SHARDSCOPE_FIELDS(checkpoint, first, limit)
};

/// What bytes of a file are. `Lost` marks those of a missing or damaged file of which nothing more is known.
SHARDSCOPE_ENUM(ByteUse, Tensor, Header, Padding, Unused, Lost);

/// A row of the shard map is one rank's files, end to end. Where one rank has nearly all files, each is a row.
struct MapRow {
    int rank = 0;
    /// The file is named only if the row is one file.
    std::string file;
    /// A missing file counts with the size that it should have.
    Index bytes = 0;
    /// The status is "ok", or the worst of "missing", "damaged" and "stray" among its files.
    std::string status = "ok";
    SHARDSCOPE_FIELDS(rank, file, bytes, status)
};

struct ContentKind {
    std::string role;
    std::string dtype;
    SHARDSCOPE_FIELDS(role, dtype)
    bool operator==(const ContentKind&) const = default;
};

struct ShardRowsReply {
    std::vector<MapRow> rows;
    std::vector<ContentKind> kinds;
    SHARDSCOPE_FIELDS(rows, kinds)
};

struct ShardRowsRequest {
    static constexpr std::string_view operation = "shard_rows";
    using Reply = ShardRowsReply;
    CheckpointRef checkpoint;
    SHARDSCOPE_FIELDS(checkpoint)
};

struct MapFile {
    std::string name;
    /// The file begins at this byte of its row.
    Index begin = 0;
    Index end = 0;
    /// This is its size on disk.
    Index bytes = 0;
    std::string status;
    SHARDSCOPE_FIELDS(name, begin, end, bytes, status)
};

/// Part of one row. Segment i reaches from edges[i] to edges[i + 1]. Where a column holds several pieces, it shows the
/// widest.
struct MapStrip {
    int row = 0;
    std::vector<Index> edges;
    /// Each entry is a tensor's number, or minus the ByteUse.
    std::vector<int> tensors;
    /// These index ShardRowsReply::kinds.
    std::vector<int> kinds;
    /// Only files that are a column wide, or that are not "ok", are listed.
    std::vector<MapFile> files;
    SHARDSCOPE_FIELDS(row, edges, tensors, kinds, files)
};

struct ShardMapReply {
    /// Strip i stands for the rows from rowBegin + i x rowsPerStrip, and shows a damaged one or else the longest.
    int rowBegin = 0;
    int rowsPerStrip = 1;
    Index begin = 0;
    Index end = 0;
    std::vector<MapStrip> strips;
    SHARDSCOPE_FIELDS(rowBegin, rowsPerStrip, begin, end, strips)
};

struct ShardMapRequest {
    static constexpr std::string_view operation = "shard_map";
    using Reply = ShardMapReply;
    CheckpointRef checkpoint;
    int rowBegin = 0;
    std::optional<int> rowEnd;
    /// The range counts bytes along the rows.
    Index begin = 0;
    std::optional<Index> end;
    /// The resolution is at most 1,024 strips of 4,096 columns.
    int strips = 128;
    int columns = 512;
    SHARDSCOPE_FIELDS(checkpoint, rowBegin, rowEnd, begin, end, strips, columns)
};

struct PieceInfo {
    ByteUse use = ByteUse::Tensor;
    std::string tensor;
    std::string role;
    std::string dtype;
    int replica = 0;
    int rank = 0;
    std::string file;
    std::string status;
    /// These place the piece on the shard map.
    int row = 0;
    Index begin = 0;
    Index end = 0;
    /// The offset in the file is absent where the file is too damaged to tell.
    std::optional<Index> byteOffset;
    /// These give the half-open range that the piece spans in the flattened tensor, and how many elements it has.
    Index elementBegin = 0;
    Index elementEnd = 0;
    Index elements = 0;
    /// Each rectangle is a row, column, height and width. The last axis gives the columns, and all others the rows.
    std::vector<Index> rectangles;
    SHARDSCOPE_FIELDS(use, tensor, role, dtype, replica, rank, file, status, row, begin, end, byteOffset, elementBegin,
                      elementEnd, elements, rectangles)
};

struct PieceAtReply {
    /// There is no piece past the end of the row.
    std::optional<PieceInfo> piece;
    SHARDSCOPE_FIELDS(piece)
};

struct PieceAtRequest {
    static constexpr std::string_view operation = "piece_at";
    using Reply = PieceAtReply;
    CheckpointRef checkpoint;
    int row = 0;
    Index position = 0;
    SHARDSCOPE_FIELDS(checkpoint, row, position)
};

struct TensorPiecesReply {
    TensorInfo tensor;
    /// `statistics` and `tile` can show these quantities of the tensor.
    std::vector<std::string> signalNames;
    /// The pieces are ordered by role, then by replica.
    std::vector<PieceInfo> pieces;
    /// This is false if there are too many pieces or rectangles to send.
    bool complete = true;
    SHARDSCOPE_FIELDS(tensor, signalNames, pieces, complete)
};

struct TensorPiecesRequest {
    static constexpr std::string_view operation = "tensor_pieces";
    using Reply = TensorPiecesReply;
    CheckpointRef checkpoint;
    std::string tensor;
    Index limit = 50'000;
    SHARDSCOPE_FIELDS(checkpoint, tensor, limit)
};

struct RankLoad {
    /// This sums the sizes of its files on disk.
    Index bytes = 0;
    Index files = 0;
    std::string status = "ok";
    /// The entries follow RanksReply::roles.
    std::vector<Index> bytesByRole;
    SHARDSCOPE_FIELDS(bytes, files, status, bytesByRole)
};

struct RanksReply {
    std::vector<std::string> roles;
    std::vector<RankLoad> ranks;
    SHARDSCOPE_FIELDS(roles, ranks)
};

struct RanksRequest {
    static constexpr std::string_view operation = "ranks";
    using Reply = RanksReply;
    CheckpointRef checkpoint;
    SHARDSCOPE_FIELDS(checkpoint)
};

struct Holding {
    int tensor = 0;
    std::vector<std::string> roles;
    Index bytes = 0;
    /// This is the largest share, from 0 to 1, that the rank holds of any role of the tensor.
    double share = 0;
    SHARDSCOPE_FIELDS(tensor, roles, bytes, share)
};

struct RankContentsReply {
    Index tensorCount = 0;
    /// The largest come first, up to the limit.
    std::vector<Holding> holdings;
    SHARDSCOPE_FIELDS(tensorCount, holdings)
};

struct RankContentsRequest {
    static constexpr std::string_view operation = "rank_contents";
    using Reply = RankContentsReply;
    CheckpointRef checkpoint;
    int rank = 0;
    Index limit = 20'000;
    SHARDSCOPE_FIELDS(checkpoint, rank, limit)
};

/// Each list has a number for each tensor, which is NaN where it lacks the role or cannot be read.
struct RoleMeasures {
    std::string role;
    std::vector<double> rms;
    std::vector<double> largest;
    SHARDSCOPE_FIELDS(role, rms, largest)
};

struct MeasuresReply {
    std::vector<RoleMeasures> roles;
    Index nonFiniteValues = 0;
    /// These are the first 10,000 pieces on ranks that hold a NaN or an infinity of their tensor and role.
    std::vector<PieceInfo> nonFinite;
    SHARDSCOPE_FIELDS(roles, nonFiniteValues, nonFinite)
};

/// Asks for statistics to colour the shard map with. It reads the first replica of everything.
struct MeasuresRequest {
    static constexpr std::string_view operation = "measures";
    using Reply = MeasuresReply;
    CheckpointRef checkpoint;
    SHARDSCOPE_FIELDS(checkpoint)
};

/// Neighbouring ranks, as one side of a flow.
struct FlowBand {
    int rankBegin = 0;
    int rankEnd = 0;
    Index bytes = 0;
    /// The strip shows the longest row among them. Tensors have their numbers in the source.
    MapStrip strip;
    SHARDSCOPE_FIELDS(rankBegin, rankEnd, bytes, strip)
};

struct BandFlow {
    int source = 0;
    int target = 0;
    Index bytes = 0;
    SHARDSCOPE_FIELDS(source, target, bytes)
};

struct PlanFlowReply {
    std::vector<FlowBand> sources;
    std::vector<FlowBand> targets;
    /// The flows are ordered by source, then by target.
    std::vector<BandFlow> flows;
    SHARDSCOPE_FIELDS(sources, targets, flows)
};

/// Asks for the totals of the plan that the conversion would run.
struct PlanFlowRequest {
    static constexpr std::string_view operation = "plan_flow";
    using Reply = PlanFlowReply;
    Conversion conversion;
    /// Each side has at most this many bands, up to 1,024.
    int bands = 16;
    SHARDSCOPE_FIELDS(conversion, bands)
};

} // namespace shardscope
