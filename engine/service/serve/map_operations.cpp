#include "engine/analysis/doctor/layers.h"
#include "engine/analysis/values/quantity.h"
#include "engine/conversion/planning.h"
#include "engine/formats/locate.h"
#include "engine/formats/open.h"
#include "engine/formats/series.h"
#include "engine/layout/expression.h"
#include "engine/runs/folder/run_folder.h"
#include "engine/runs/watch/foreign_run.h"
#include "engine/runs/watch/run_list.h"
#include "engine/service/analysis_operations.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/service/serve/server.h"
#include "engine/service/serve/shard_map_index.h"
#include "engine/service/shown_layouts.h"
#include "engine/support/text.h"

#include <cmath>
#include <map>
#include <mutex>
#include <unordered_set>

namespace shardscope {
namespace {

constexpr std::size_t maxFolderEntries = 20'000;
constexpr int maxStrips = 1024;
constexpr int maxColumns = 4096;
constexpr Index maxRectangleNumbers = 1'000'000;
constexpr std::size_t maxNonFinitePieces = 10'000;

fs::path absolutePathOf(std::string path) {
    if (isObjectUrl(path))
        return resolvedSource(path).string();
    if (const char* home = std::getenv("HOME"); home && (path.empty() || path == "~" || path.starts_with("~/")))
        path.replace(0, 1, home);
    while (path.size() > 1 && path.ends_with('/'))
        path.pop_back();
    std::error_code error;
    if (!fs::exists(path, error))
        refuse("{}: {}", path, error ? error.message() : "no such file or folder");
    const bool hasDots =
        std::ranges::any_of(fs::path(path), [](const fs::path& part) { return part == "." || part == ".."; });
    return hasDots ? fs::canonical(path) : fs::absolute(path);
}

/// Finds the nearest folder above a numbered checkpoint that holds more like it. A Trainer's lie two folders deep.
std::string seriesAround(fs::path checkpoint) {
    for (int level = 0; level < 2; ++level) {
        if (!numberInName(checkpoint.filename().string()))
            break;
        const bool hasSiblings = seriesOf(checkpoint).size() > 1;
        checkpoint = checkpoint.parent_path();
        if (hasSiblings && listCheckpoints(checkpoint).size() > 1)
            return checkpoint;
    }
    return {};
}

/// What an edit computes lies in no file yet, so an edited checkpoint is mapped as `edit` would write it.
std::shared_ptr<const ShardMapIndex> mapOf(const CheckpointRef& checkpoint, Context& context) {
    const std::shared_ptr<const Layout> layout = context.open(checkpoint);
    std::shared_ptr<const ShardMapIndex> stored = ShardMapIndex::of(layout);
    if (!layout->edits)
        return stored;
    static std::mutex mutex;
    static std::pair<std::shared_ptr<const Layout>, std::shared_ptr<const ShardMapIndex>> last;
    const std::scoped_lock lock(mutex);
    if (last.first == layout)
        return last.second;
    last = {layout, stored};
    try {
        const std::shared_ptr<const Plan> plan = planConversion(
            {.reshape = ReshapeRequest{checkpoint, layout->location().name(), std::string(sameFormat)}}, layout);
        last.second = std::make_shared<const ShardMapIndex>(std::shared_ptr<const Layout>(plan, &plan->target().layout),
                                                            stored.get());
    } catch (const Error&) {
        return stored; // The Edit view says why it cannot be written.
    }
    return last.second;
}

std::vector<int> unreadableTensors(const ShardMapIndex& shardMap) {
    std::vector<int> unreadable(shardMap.tensors().size());
    const std::vector<File>& files = shardMap.layout().files;
    for (FileId file = 0; file < std::ssize(files); ++file)
        if (files[file].status != FileStatus::Ok)
            for (const LocatedPiece& located : shardMap.pieces().in(file))
                unreadable[shardMap.numberOf(*located.tensor)] = 1;
    return unreadable;
}

std::size_t indexIn(std::vector<std::string>& names, const std::string& name) {
    const std::size_t index = std::ranges::find(names, name) - names.begin();
    if (index == names.size())
        names.push_back(name);
    return index;
}

Index coveredElements(const PieceInfo& piece) {
    Index elements = 0;
    for (std::size_t at = 0; at < piece.rectangles.size(); at += 4)
        elements += piece.rectangles[at + 2] * piece.rectangles[at + 3];
    return elements;
}

/// Makes a piece of flat, packed codes cover the elements of the weight that they stand for.
void unpack(PieceInfo& piece, const Tensor& weight) {
    const Index packing = storedOriginOf({weight, weight.contents.front()}).packing;
    const Range range =
        intersect(Range{piece.elementBegin * packing, piece.elementEnd * packing}, {0, elementsOf(weight.shape)});
    piece.elementBegin = range.begin;
    piece.elementEnd = range.end;
    piece.elements = range.size();
    piece.rectangles.clear();
    if (range.empty())
        return;
    const Index columns = weight.shape.empty() ? 1 : weight.shape.back();
    for (const Box& box : boxesOf(range, {elementsOf(weight.shape) / columns, columns}))
        piece.rectangles.insert(piece.rectangles.end(), {box.offset[0], box.offset[1], box.size[0], box.size[1]});
}

void addNonFinitePieces(const ShardMapIndex& shardMap, const QuantityStatistics& statistics,
                        std::vector<PieceInfo>& pieces) {
    std::unordered_set<int> ranks;
    for (const RankSummary& rank : statistics.ranks)
        if (rank.summary.nans + rank.summary.infinities > 0)
            ranks.insert(rank.rank);
    const Tensor& tensor = shardMap.tensorNamed(statistics.tensor);
    forEachPieceOf(tensor, *tensor.find(statistics.signal), [&](const LocatedPiece& located) {
        if (located.replica == 0 && pieces.size() < maxNonFinitePieces &&
            ranks.contains(shardMap.layout().files[located.piece.address.file].rank))
            pieces.push_back(shardMap.describe(located));
    });
}

struct Bands {
    int ranksPerBand;
    std::vector<FlowBand> bands;
};

Bands bandsOf(const ShardMapIndex& shardMap, int most) {
    Bands result{static_cast<int>(ceilDiv(shardMap.rankCount(), most))};
    for (int begin = 0; begin < shardMap.rankCount(); begin += result.ranksPerBand) {
        FlowBand band{begin, std::min(begin + result.ranksPerBand, shardMap.rankCount())};
        for (int rank = band.rankBegin; rank < band.rankEnd; ++rank)
            band.bytes += shardMap.rows()[rank].bytes;
        const int row = shardMap.rowToShow({band.rankBegin, band.rankEnd});
        band.strip = shardMap.strip(row, {0, shardMap.rows()[row].bytes}, 400);
        result.bands.push_back(std::move(band));
    }
    return result;
}

} // namespace

IdentifyReply handle(const IdentifyRequest& request, Context&) {
    const fs::path path = absolutePathOf(request.path);
    if (fs::is_directory(path / "attempts/1")) {
        const RunFolder run(path);
        const fs::path saves = run.checkpointsOf(run.lastAttempt());
        return {path, PathKind::Run,
                fs::is_directory(saves) && !listCheckpoints(saves).empty() ? saves.string() : std::string()};
    }
    const std::string name = lowerCase(path.filename().string());
    if (!Location(path).isFolder())
        return {path,
                name.ends_with(".json") && !name.ends_with(".index.json") ? PathKind::Config : PathKind::Checkpoint};
    const bool mayHoldRuns = !isObjectUrl(path.native());
    if (mayHoldRuns && !runsIn(path).empty())
        return {path, PathKind::Runs};
    const std::size_t checkpoints = listCheckpoints(path).size();
    // One model with its training logs beside it is a checkpoint first.
    if (mayHoldRuns && checkpoints != 1 && ForeignRun::hasScalars(path))
        return {path, PathKind::Run, checkpoints > 1 ? path.string() : std::string()};
    if (checkpoints > 1)
        return {path, PathKind::Series, path};
    return {path, PathKind::Checkpoint, seriesAround(path)};
}

ListFolderReply handle(const ListFolderRequest& request, Context& context) {
    ListFolderReply reply{.path = absolutePathOf(request.path)};
    for (FolderEntry& entry : Location(reply.path).list()) {
        context.task.checkCancelled();
        reply.complete = reply.folders.size() + reply.files.size() < maxFolderEntries;
        if (!reply.complete)
            break;
        if (!entry.name.starts_with('.'))
            (entry.isFolder ? reply.folders : reply.files).push_back(std::move(entry.name));
    }
    std::ranges::sort(reply.folders, naturalLess);
    std::ranges::sort(reply.files, naturalLess);
    return reply;
}

CatalogReply handle(const CatalogRequest& request, Context& context) {
    const std::shared_ptr<const Layout> stored = context.open(request.checkpoint);
    const std::shared_ptr<const Layout> shown = shownLayoutOf(stored, KeptScales::All);
    const auto shardMap = ShardMapIndex::of(stored);
    CatalogReply reply{.total = std::ssize(shardMap->tensors())};
    const std::vector<int> unreadable = unreadableTensors(*shardMap);
    std::string_view previous;
    int layer = -1;
    for (Index number = 0; number < reply.total && std::ssize(reply.names) < request.limit; ++number) {
        const Tensor& tensor = *shardMap->tensors()[number];
        const std::string_view name = layerOf(tensor.name);
        if (std::exchange(previous, name) != name || number == 0)
            ++layer;
        if (number < request.first)
            continue;
        reply.names.push_back(tensor.name);
        reply.shapes.push_back(shown->tensors[&tensor - stored->tensors.data()].shape);
        reply.layers.push_back(layer);
        reply.groups.push_back(tensor.group.value_or(-1));
        reply.lost.push_back(unreadable[number]);
        if (stored->edits && stored->edits->tensors.contains(tensor.name))
            reply.edited.push_back(number);
    }
    return reply;
}

ShardRowsReply handle(const ShardRowsRequest& request, Context& context) {
    const auto shardMap = mapOf(request.checkpoint, context);
    return {shardMap->rows(), shardMap->kinds()};
}

ShardMapReply handle(const ShardMapRequest& request, Context& context) {
    if (request.strips < 1 || request.strips > maxStrips || request.columns < 1 || request.columns > maxColumns)
        refuse("a shard map has 1 to {} strips and 1 to {} columns", maxStrips, maxColumns);
    const auto shardMap = mapOf(request.checkpoint, context);
    const Index rowCount = std::ssize(shardMap->rows());
    const Range rows = intersect(Range{request.rowBegin, request.rowEnd.value_or(rowCount)}, {0, rowCount});
    const Index longest = std::ranges::max(shardMap->rows(), {}, &MapRow::bytes).bytes;
    const Range bytes = intersect(Range{request.begin, request.end.value_or(longest)}, {0, longest});

    const Index step = std::max<Index>(1, ceilDiv(rows.size(), request.strips));
    // Groups start at multiples of their size, so that panning does not change which row stands for them.
    const Index first = rows.begin / step * step;
    ShardMapReply reply{static_cast<int>(first), static_cast<int>(step), bytes.begin, bytes.end};
    reply.strips.resize(rows.empty() ? 0 : ceilDiv(rows.end - first, step));
    parallelFor(std::ssize(reply.strips), [&](Index strip, int) {
        context.task.checkCancelled();
        const Range group{first + strip * step, std::min(first + (strip + 1) * step, rowCount)};
        reply.strips[strip] = shardMap->strip(shardMap->rowToShow(group), bytes, request.columns);
    });
    return reply;
}

PieceAtReply handle(const PieceAtRequest& request, Context& context) {
    const auto shardMap = mapOf(request.checkpoint, context);
    if (request.row < 0 || request.row >= std::ssize(shardMap->rows()))
        refuse("the shard map has no row {}", request.row);
    return {shardMap->pieceAt(request.row, request.position)};
}

TensorPiecesReply handle(const TensorPiecesRequest& request, Context& context) {
    const std::shared_ptr<const Layout> stored = context.open(request.checkpoint);
    const std::shared_ptr<const Layout> values = shownLayoutOf(stored, KeptScales::All);
    const auto shardMap = mapOf(request.checkpoint, context);
    const Tensor& own = ShardMapIndex::of(stored)->tensorNamed(request.tensor);
    const Tensor& shown = values->tensors[&own - stored->tensors.data()];
    const Tensor* mapped = stored->edits ? shardMap->layout().find(own.name) : &own;
    TensorPiecesReply reply{infoOf(shown), quantitiesOf(shown)};
    if (!mapped)
        return reply;
    const Tensor& tensor = *mapped;
    Index numbers = 0;
    for (const Content& content : tensor.contents) {
        forEachPieceOf(tensor, content, [&](const LocatedPiece& located) {
            context.task.checkCancelled();
            if (std::ssize(reply.pieces) >= request.limit || numbers >= maxRectangleNumbers) {
                reply.complete = false;
                return;
            }
            PieceInfo piece = shardMap->describe(located);
            if (shown.shape != tensor.shape)
                unpack(piece, shown);
            numbers += std::ssize(piece.rectangles);
            reply.complete = reply.complete && coveredElements(piece) == piece.elements;
            if (piece.elements > 0)
                reply.pieces.push_back(std::move(piece));
        });
    }
    return reply;
}

RanksReply handle(const RanksRequest& request, Context& context) {
    const auto shardMap = mapOf(request.checkpoint, context);
    const Layout& layout = shardMap->layout();
    RanksReply reply;
    for (const ContentKind& kind : shardMap->kinds())
        indexIn(reply.roles, kind.role);
    reply.ranks.assign(shardMap->rankCount(), {.bytesByRole = std::vector<Index>(reply.roles.size())});
    const auto loadOf = [&](const File& file) -> RankLoad& { return reply.ranks[std::max(file.rank, 0)]; };
    for (const File& file : layout.files) {
        loadOf(file).bytes += file.stamp.size;
        loadOf(file).files += file.status == FileStatus::Missing ? 0 : 1;
        worsen(loadOf(file).status, file);
    }
    for (const Tensor& tensor : layout.tensors) {
        context.task.checkCancelled();
        for (const Content& content : tensor.contents) {
            const std::size_t role = indexIn(reply.roles, content.role);
            forEachPieceOf(tensor, content, [&](const LocatedPiece& located) {
                if (located.piece.address.record >= 0)
                    loadOf(layout.files[located.piece.address.file]).bytesByRole[role] +=
                        bytesOf(content.dtype, located.piece.range.size());
            });
        }
    }
    return reply;
}

RankContentsReply handle(const RankContentsRequest& request, Context& context) {
    const auto shardMap = mapOf(request.checkpoint, context);
    if (request.rank < 0 || request.rank >= shardMap->rankCount())
        refuse("there is no rank {}; the last is {}", request.rank, shardMap->rankCount() - 1);
    std::map<int, Holding> holdings;
    std::map<std::pair<const Content*, std::size_t>, Index> elementsOfReplica;
    const std::vector<File>& files = shardMap->layout().files;
    for (FileId file = 0; file < std::ssize(files); ++file) {
        if (files[file].rank != request.rank)
            continue;
        context.task.checkCancelled();
        for (const LocatedPiece& located : shardMap->pieces().in(file)) {
            Holding& holding = holdings[shardMap->numberOf(*located.tensor)];
            indexIn(holding.roles, located.content->role);
            holding.bytes += bytesOf(located.content->dtype, located.piece.range.size());
            Index& elements = elementsOfReplica[{located.content, located.replica}];
            for (const Block& block : blocksIn(*located.part->slice, located.piece.range))
                elements += elementsOf(block.box.size);
            const Index all = std::max<Index>(elementsOf(located.tensor->shape), 1);
            holding.share = std::max(holding.share, static_cast<double>(elements) / static_cast<double>(all));
        }
    }
    RankContentsReply reply{.tensorCount = std::ssize(holdings)};
    for (auto& [number, holding] : holdings)
        reply.holdings.emplace_back(std::move(holding)).tensor = number;
    std::ranges::stable_sort(reply.holdings, std::greater(), &Holding::bytes);
    reply.holdings.resize(std::clamp<Index>(request.limit, 0, reply.tensorCount));
    return reply;
}

MeasuresReply handle(const MeasuresRequest& request, Context& context) {
    const auto shardMap = ShardMapIndex::of(context.open(request.checkpoint));
    StatisticsRequest scan{.checkpoint = request.checkpoint};
    for (const ContentKind& kind : shardMap->kinds())
        indexIn(scan.signalNames, kind.role);
    MeasuresReply reply;
    const std::vector<double> unknown(shardMap->tensors().size(), std::nan(""));
    for (const std::string& role : scan.signalNames)
        reply.roles.push_back({role, unknown, unknown});
    for (const QuantityStatistics& statistics : handle(scan, context).tensors) {
        if (!statistics.error.empty())
            continue;
        const Summary& summary = statistics.summary;
        const int number = shardMap->numberOf(shardMap->tensorNamed(statistics.tensor));
        RoleMeasures& measures = reply.roles[indexIn(scan.signalNames, statistics.signal)];
        measures.rms[number] = summary.rms;
        measures.largest[number] = std::max(-summary.min, summary.max);
        reply.nonFiniteValues += summary.nans + summary.infinities;
        if (summary.nans + summary.infinities > 0 && scan.tensors.size() < maxNonFinitePieces &&
            (scan.tensors.empty() || scan.tensors.back() != statistics.tensor))
            scan.tensors.push_back(statistics.tensor);
    }
    // Only these tensors are read again, to learn the ranks.
    scan.perRank = true;
    if (!scan.tensors.empty())
        for (const QuantityStatistics& statistics : handle(scan, context).tensors)
            addNonFinitePieces(*shardMap, statistics, reply.nonFinite);
    return reply;
}

PlanFlowReply handle(const PlanFlowRequest& request, Context& context) {
    if (request.bands < 1 || request.bands > maxStrips)
        refuse("a flow has 1 to {} bands", maxStrips);
    const std::shared_ptr<const Layout> stored = context.open(request.conversion.source());
    const auto numbering = ShardMapIndex::of(stored);
    const std::shared_ptr<const Plan> plan = planConversion(request.conversion, stored);
    context.task.checkCancelled();
    // Tensors under another framework's names are computed, and lie in no file.
    const auto source = plan->source().mapping.empty() ? std::shared_ptr<const Layout>(plan, &plan->source()) : stored;
    Bands sources = bandsOf(ShardMapIndex(source, numbering.get()), request.bands);
    Bands targets = bandsOf(ShardMapIndex({plan, &plan->target().layout}, numbering.get()), request.bands);
    context.task.checkCancelled();
    std::map<std::pair<int, int>, Index> totals;
    for (const Flow& flow : plan->flows())
        totals[{flow.sourceRank / sources.ranksPerBand, flow.targetRank / targets.ranksPerBand}] += flow.bytes;
    PlanFlowReply reply{std::move(sources.bands), std::move(targets.bands)};
    for (const auto& [bands, bytes] : totals)
        reply.flows.push_back({bands.first, bands.second, bytes});
    return reply;
}

} // namespace shardscope
