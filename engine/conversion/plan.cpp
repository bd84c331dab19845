#include "engine/conversion/plan.h"

#include "engine/edits/cast.h"
#include "engine/layout/expression.h"
#include "engine/layout/overlap.h"

#include <map>
#include <unordered_set>

namespace shardscope {
namespace {

const Content* originOf(const Tensor& source, const Content& wanted) {
    const Content* same = source.find(wanted.role);
    // The mean of rounded weights is not the rounded mean of their masters.
    if (same && (same->role != role::weight || same->combine != Combine::Computed))
        return same;
    return wanted.role == role::weight || wanted.role == role::master ? source.bestWeights() : nullptr;
}

void followMoves(const Values& values, const Box& box, OverlapFinder& overlaps,
                 const std::function<void(const Piece&, Index)>& add) {
    if (const Expression* expression = expressionOf(values))
        for (const auto& [input, source] : expression->sourcesOf(box))
            followMoves(input, source, overlaps, add);
    else
        overlaps.forEach(values.content.replicas.front(), box,
                         [&](const Overlap& overlap) { add(overlap.piece, elementsOf(overlap.box.size)); });
}

} // namespace

Plan::Plan(std::shared_ptr<const Layout> source, Target target, std::vector<std::shared_ptr<const Plan>> others)
    : m_source(std::move(source)), m_target(std::move(target)), m_others(std::move(others)), m_pieces(m_target.layout) {
    const TensorsByName sourceTensors(*m_source);
    for (const Tensor& tensor : m_target.layout.tensors) {
        const Tensor* origin = sourceTensors.find(tensor.name);
        if (!origin || origin->shape != tensor.shape)
            refuse("the source has no tensor {} of shape {}", tensor.name, formatShape(tensor.shape));
        for (const Content& content : tensor.contents) {
            const Content* values = originOf(*origin, content);
            if (!values || !canConvert(values->dtype, content.dtype))
                refuse("the source has no {} for {} that can be stored as {}", content.role, tensor.name,
                       nameOf(content.dtype));
            Origin& from = m_origins.emplace(&content, Origin{origin, values}).first->second;
            if (values->dtype != content.dtype)
                from.cast = std::make_unique<const Content>(castTo(content.dtype, *origin, *values));
        }
    }
}

std::vector<const Plan*> Plan::withOthers() const {
    std::vector plans{this};
    for (const auto& other : m_others)
        plans.push_back(other.get());
    return plans;
}

Index Plan::totalBytes() const {
    Index bytes = 0;
    for (const Plan* plan : withOthers())
        bytes = checkedAdd(bytes, plan->outputBytes());
    return bytes;
}

Index Plan::outputBytes() const {
    Index bytes = 0;
    for (const File& file : m_target.layout.files)
        bytes = checkedAdd(bytes, file.stamp.size);
    return bytes;
}

std::vector<Fill> Plan::fillsOf(FileId targetFile) const {
    std::vector<Fill> fills;
    for (const LocatedPiece& located : m_pieces.in(targetFile)) {
        const auto& [tensor, content, cast] = m_origins.at(located.content);
        const Address& address = located.piece.address;
        const DType dtype = located.content->dtype;
        fills.push_back({address.record, bytesOf(dtype, address.element), tensor, content, located.part->origin,
                         located.part->slice.get(), located.piece.range, cast ? cast.get() : content});
    }
    const std::vector<Record>& records = m_target.layout.files[targetFile].records;
    std::ranges::stable_sort(fills, {}, [&](const Fill& fill) { return records[fill.record].offset; });
    return fills;
}

std::vector<Flow> Plan::flows() const {
    std::map<std::pair<int, int>, Index> totals;
    OverlapFinder overlaps;
    for (FileId file = 0; file < std::ssize(m_target.layout.files); ++file) {
        for (const Fill& fill : fillsOf(file)) {
            const auto add = [&](const Piece& piece, Index elements) {
                totals[{m_target.layout.files[file].rank, m_source->files[piece.address.file].rank}] +=
                    bytesOf(fill.written->dtype, elements);
            };
            const Values values{*fill.tensor, *fill.content, fill.replica};
            // The flows count each byte of the output once, so they follow only the first of several inputs.
            const StoredOrigin origin = storedOriginOf(values);
            if (expressionOf(origin.values)) {
                for (const Block& block : blocksIn(*fill.slice, fill.range))
                    followMoves(values, block.box, overlaps, add);
                continue;
            }
            const Replica& replica = origin.replica();
            if (const Shape& stored = origin.values.tensor.shape; stored != fill.tensor->shape) {
                for (const Box& box : boxesOf(origin.storedRangeOf(fill.range), stored))
                    overlaps.forEach(replica, box, [&](const Overlap& overlap) {
                        add(overlap.piece, elementsOf(overlap.box.size) * origin.packing);
                    });
                continue;
            }
            if (const Part* part = flatPart(replica, fill.tensor->shape);
                part && isFull(*fill.slice, fill.tensor->shape)) {
                part->placement.forEachPiece(
                    fill.range, [&](const Piece& piece) { add(piece, intersect(piece.range, fill.range).size()); });
                continue;
            }
            for (const Block& block : blocksIn(*fill.slice, fill.range))
                overlaps.forEach(replica, block.box,
                                 [&](const Overlap& overlap) { add(overlap.piece, elementsOf(overlap.box.size)); });
        }
    }
    std::vector<Flow> flows;
    for (const auto& [ranks, bytes] : totals)
        flows.push_back({ranks.second, ranks.first, bytes});
    return flows;
}

std::vector<std::pair<const Tensor*, const Content*>> Plan::inputs() const {
    std::vector<std::pair<const Tensor*, const Content*>> inputs;
    std::unordered_set<const Content*> seen;
    for (const Tensor& tensor : m_target.layout.tensors)
        for (const Content& content : tensor.contents)
            forEachStoredInput({*m_origins.at(&content).tensor, *m_origins.at(&content).content},
                               [&](const Values& input) {
                                   if (seen.insert(&input.content).second)
                                       inputs.emplace_back(&input.tensor, &input.content);
                               });
    return inputs;
}

} // namespace shardscope
