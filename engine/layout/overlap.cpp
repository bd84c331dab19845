#include "engine/layout/overlap.h"

#include <numeric>

namespace shardscope {
namespace {

void visitBlock(const Part& part, const Block& block, const Box& wanted,
                const std::function<void(const Overlap&)>& visit) {
    std::optional<Box> local = intersect(block.box, wanted);
    if (!local)
        return;
    const Shape& shape = part.slice->shape;
    const Shape flatStrides = contiguousStrides(shape);
    Range span{0, 1};
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
        local->offset[axis] += block.local[axis] - block.box.offset[axis];
        span.begin += local->offset[axis] * flatStrides[axis];
        span.end += (local->offset[axis] + local->size[axis] - 1) * flatStrides[axis];
    }
    const Shape& strides = part.placement.strides().empty() ? flatStrides : part.placement.strides();
    part.placement.forEachPiece(span, [&](const Piece& piece) {
        for (const Box& held : boxesOf(piece.range, shape)) {
            std::optional<Box> common = intersect(held, *local);
            if (!common)
                continue;
            const Index element = piece.address.element + dot(common->offset, strides) - piece.range.begin;
            for (std::size_t axis = 0; axis < shape.size(); ++axis)
                common->offset[axis] += block.box.offset[axis] - block.local[axis];
            visit({part, piece, *common, element, strides});
        }
    });
}

} // namespace

Index dot(const Shape& position, const Shape& strides) {
    return std::inner_product(position.begin(), position.end(), strides.begin(), Index{0});
}

const Part* flatPart(const Replica& replica, const Shape& logical) {
    const bool flat =
        replica.size() == 1 && isFull(*replica.front().slice, logical) && replica.front().placement.strides().empty();
    return flat ? &replica.front() : nullptr;
}

const std::vector<OverlapFinder::Entry>& OverlapFinder::sortedBlocks(const Replica& replica) {
    const auto [found, isNew] = m_sorted.try_emplace(&replica);
    std::vector<Entry>& entries = found->second;
    if (!isNew)
        return entries;
    for (const Part& part : replica)
        for (const Block& block : part.slice->blocks)
            entries.push_back({&part, &block, 0});
    std::ranges::sort(entries, {}, [](const Entry& entry) { return entry.block->box.offset.front(); });
    Index reach = 0;
    for (Entry& entry : entries)
        entry.reach = reach = std::max(reach, entry.block->box.offset.front() + entry.block->box.size.front());
    return entries;
}

void OverlapFinder::forEach(const Replica& replica, const Box& box, const std::function<void(const Overlap&)>& visit) {
    constexpr std::size_t fewParts = 16;
    if (replica.size() <= fewParts || box.size.empty()) {
        for (const Part& part : replica)
            for (const Block& block : part.slice->blocks)
                visitBlock(part, block, box, visit);
        return;
    }
    const std::vector<Entry>& entries = sortedBlocks(replica);
    const Range rows{box.offset.front(), box.offset.front() + box.size.front()};
    auto entry = std::ranges::partition_point(entries, [&](const Entry& e) { return e.reach <= rows.begin; });
    for (; entry != entries.end() && entry->block->box.offset.front() < rows.end; ++entry)
        visitBlock(*entry->part, *entry->block, box, visit);
}

} // namespace shardscope
