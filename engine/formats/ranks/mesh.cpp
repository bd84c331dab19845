#include "engine/formats/ranks/mesh.h"

#include "engine/layout/overlap.h"

#include <algorithm>
#include <optional>

namespace shardscope::ranks {
namespace {

constexpr Index mostBlocks = 4096;

/// The positions that a rank holds along one axis, in the order in which it holds them.
using Runs = std::vector<Range>;

Index lengthOf(const Runs& runs) {
    Index length = 0;
    for (const Range run : runs)
        length += run.size();
    return length;
}

/// Appends what lies at the local positions `wanted`.
void takeRuns(const Runs& from, Range wanted, Runs& to) {
    Index at = 0;
    for (const Range run : from) {
        if (const Range common = intersect(Range{at, at + run.size()}, wanted); !common.empty())
            to.push_back({run.begin + common.begin - at, run.begin + common.end - at});
        at += run.size();
    }
}

/// FSDP cuts what tensor parallelism has cut before, although its dimension comes first. It says so with a split factor
/// that is the size of the later dimensions. Returns nothing if the factors mean no such order.
std::optional<std::vector<std::size_t>> orderOfCuts(const Mesh& mesh, const std::vector<MeshCut>& cuts,
                                                    const std::vector<std::size_t>& dimensions) {
    std::vector<std::size_t> order;
    for (auto dimension = dimensions.rbegin(); dimension != dimensions.rend(); ++dimension) {
        auto place = order.begin();
        Index before = 1;
        for (; before < cuts[*dimension].splitFactor && place != order.end(); ++place)
            before *= mesh.shape[*place];
        if (before != cuts[*dimension].splitFactor)
            return std::nullopt;
        order.insert(place, *dimension);
    }
    return order;
}

Runs runsAlong(int axis, Index size, const Mesh& mesh, const std::vector<MeshCut>& cuts) {
    std::vector<std::size_t> dimensions;
    for (std::size_t dimension = 0; dimension < cuts.size(); ++dimension)
        if (cuts[dimension].axis == axis)
            dimensions.push_back(dimension);
    const std::optional<std::vector<std::size_t>> order = orderOfCuts(mesh, cuts, dimensions);
    Runs runs{{0, size}};
    for (const std::size_t dimension : order.value_or(dimensions)) {
        const Index parts = order ? 1 : cuts[dimension].splitFactor;
        const Index length = lengthOf(runs);
        if (parts < 1 || checkedMultiply(parts, std::ssize(runs)) > mostBlocks)
            refuse("its strided shards have {} parts, and the limit is {}", parts, mostBlocks);
        // Releases of PyTorch disagree on such shards.
        if (parts > 1 && length % (parts * mesh.shape[dimension]) != 0)
            refuse("its strided shards cut {} positions unevenly", length);
        const Range own = chunkOf(length / parts, mesh.shape[dimension], mesh.coordinate[dimension]);
        Runs kept;
        for (Index part = 0; part < parts; ++part)
            takeRuns(runs, {part * (length / parts) + own.begin, part * (length / parts) + own.end}, kept);
        runs = std::move(kept);
    }
    return runs;
}

} // namespace

Index Mesh::rank() const {
    return dot(coordinate, contiguousStrides(shape));
}

Range chunkOf(Index count, Index ranks, Index rank) {
    const Index size = ceilDiv(count, ranks);
    const Index begin = std::min(checkedMultiply(rank, size), count);
    return {begin, begin + std::min(size, count - begin)};
}

Slice localSliceOf(const Shape& logical, const Mesh& mesh, const std::vector<MeshCut>& cuts) {
    Slice slice{.blocks = {Block()}};
    for (int axis = 0; axis < std::ssize(logical); ++axis) {
        const Runs runs = runsAlong(axis, logical[axis], mesh, cuts);
        if (std::ssize(runs) * std::ssize(slice.blocks) > mostBlocks)
            refuse("its strided shards have more than {} parts, which is the limit", mostBlocks);
        std::vector<Block> blocks;
        for (const Block& outer : slice.blocks) {
            Index local = 0;
            for (const Range run : runs) {
                Block& block = blocks.emplace_back(outer);
                block.local.push_back(local);
                block.box.offset.push_back(run.begin);
                block.box.size.push_back(run.size());
                local += run.size();
            }
        }
        slice.shape.push_back(lengthOf(runs));
        slice.blocks = std::move(blocks);
    }
    return slice;
}

} // namespace shardscope::ranks
