#include "engine/analysis/values/damage.h"

#include "engine/layout/expression.h"
#include "engine/layout/layout_index.h"

namespace shardscope {
namespace {

/// Calls `visit(flat position in the tensor, range of the flattened slice)` for each row of `box`, a part of `block`.
void forEachRow(const Shape& logical, const Slice& slice, const Block& block, const Box& box,
                const std::function<void(Index, Range)>& visit) {
    const Shape logicalStrides = contiguousStrides(logical);
    const Shape localStrides = contiguousStrides(slice.shape);
    const Index length = box.size.back();
    for (Index flat = 0, count = elementsOf(box.size); flat < count; flat += length) {
        Index global = 0;
        Index local = 0;
        Index rest = flat;
        for (std::size_t axis = logical.size(); axis-- > 0; rest /= box.size[axis]) {
            const Index at = box.offset[axis] + rest % box.size[axis];
            global += at * logicalStrides[axis];
            local += (at - block.box.offset[axis] + block.local[axis]) * localStrides[axis];
        }
        visit(global, {local, local + length});
    }
}

} // namespace

std::vector<OwnedRange> ownersOf(const Layout& layout, const Tensor& tensor, const Content& content, Range range) {
    std::vector<OwnedRange> owned;
    if (content.replicas.empty() && content.expression) {
        const StoredOrigin origin = storedOriginOf({tensor, content});
        if (&origin.values.content != &content)
            owned = ownersOf(layout, origin.values.tensor, origin.values.content, origin.storedRangeOf(range));
        for (OwnedRange& run : owned)
            run.range = intersect({run.range.begin * origin.packing, run.range.end * origin.packing}, range);
    }
    if (content.replicas.empty())
        return owned;
    const std::vector<Box> boxes = boxesOf(range, tensor.shape);
    for (const Part& part : content.replicas.front()) {
        const std::function<void(Index, Range)> addRun = [&](Index start, Range local) {
            part.placement.forEachPiece(local, [&](const Piece& piece) {
                const Range shared = intersect(piece.range, local);
                const Range run{start + shared.begin - local.begin, start + shared.end - local.begin};
                const int rank = layout.files[piece.address.file].rank;
                if (!owned.empty() && owned.back().rank == rank && owned.back().range.end == run.begin)
                    owned.back().range.end = run.end;
                else if (!run.empty())
                    owned.push_back({rank, run});
            });
        };
        if (tensor.shape.empty() || isFull(*part.slice, tensor.shape)) {
            addRun(range.begin, range);
            continue;
        }
        for (const Block& block : part.slice->blocks)
            for (const Box& box : boxes)
                if (const std::optional<Box> shared = intersect(block.box, box))
                    forEachRow(tensor.shape, *part.slice, block, *shared, addRun);
    }
    std::ranges::sort(owned, {}, [](const OwnedRange& run) { return run.range.begin; });
    return owned;
}

void locate(Finding& finding, const Layout& layout, const Tensor& tensor, const Content& content, Range elements,
            Index at, std::size_t replica) {
    finding.tensors.insert(finding.tensors.begin(), tensor.name);
    finding.role = content.role;
    finding.elementBegin = elements.begin;
    finding.elementEnd = elements.end;
    const StoredOrigin origin = storedOriginOf({tensor, content, replica});
    if (const std::optional<LocatedPiece> held =
            pieceHolding(origin.values.tensor, origin.values.content, at / origin.packing, replica)) {
        const File& file = layout.files[held->piece.address.file];
        finding.file = file.name;
        finding.rank = file.rank;
    }
}

} // namespace shardscope
