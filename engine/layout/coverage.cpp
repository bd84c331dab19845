#include "engine/layout/coverage.h"

#include "engine/layout/layout_index.h"
#include "engine/layout/overlap.h"
#include "engine/support/text.h"

#include <set>
#include <unordered_set>

namespace shardscope {
namespace {

std::vector<Box> boxesIn(const Replica& replica) {
    std::vector<Box> boxes;
    for (const Part& part : replica) {
        const auto add = [&](Range range) {
            for (Block& block : blocksIn(*part.slice, range))
                boxes.push_back(std::move(block.box));
        };
        if (part.placement.shards())
            add({0, elementsOf(part.slice->shape)});
        else
            part.placement.forEachPiece([&](const Piece& piece) { add(piece.range); });
    }
    return boxes;
}

/// Sweeps along the axis on which the boxes differ most.
std::optional<Box> firstOverlap(std::vector<Box>& boxes) {
    if (boxes.size() < 2 || boxes.front().size.empty())
        return boxes.size() < 2 ? std::nullopt : std::optional(Box());
    std::size_t axis = 0;
    for (std::size_t candidate = 0, most = 0; candidate < boxes.front().size.size(); ++candidate) {
        std::set<Index> starts;
        for (const Box& box : boxes)
            starts.insert(box.offset[candidate]);
        if (starts.size() > most)
            std::tie(axis, most) = std::pair(candidate, starts.size());
    }
    std::ranges::sort(boxes, {}, [&](const Box& box) { return box.offset[axis]; });
    for (auto box = boxes.begin(); box != boxes.end(); ++box)
        for (auto next = box + 1; next != boxes.end() && next->offset[axis] < box->offset[axis] + box->size[axis];
             ++next)
            if (std::optional<Box> common = intersect(*box, *next))
                return common;
    return std::nullopt;
}

/// Pieces that follow each other from the first element to the last need no geometry.
bool isUnbroken(const Placement& placement, Index elements) {
    if (placement.shards())
        return true;
    Index end = 0;
    placement.forEachPiece([&](const Piece& piece) { end = piece.range.begin == end ? piece.range.end : -1; });
    return end == elements;
}

std::optional<Finding> faultOf(const Tensor& tensor, const Content& content, const Replica& replica) {
    if (const Part* part = flatPart(replica, tensor.shape);
        part && isUnbroken(part->placement, elementsOf(tensor.shape)))
        return std::nullopt;
    std::vector<Box> boxes = boxesIn(replica);
    Finding finding{
        .advice = "Use another checkpoint: no value is made up.", .tensors = {tensor.name}, .role = content.role};
    if (const std::optional<Box> common = firstOverlap(boxes)) {
        finding.code = "overlap";
        finding.message =
            fmt::format("two pieces of {} ({}) overlap at {}", tensor.name, content.role, formatShape(common->offset));
        return finding;
    }
    Index missing = elementsOf(tensor.shape);
    for (const Box& box : boxes)
        missing -= elementsOf(box.size);
    if (missing == 0)
        return std::nullopt;
    finding.code = "gap";
    finding.message = fmt::format("no piece holds {} of the {} of {} ({})", formatCount(missing),
                                  counted(elementsOf(tensor.shape), "element"), tensor.name, content.role);
    return finding;
}

} // namespace

void checkCoverage(Layout& layout) {
    for (const Tensor& tensor : layout.tensors) {
        for (const Content& content : tensor.contents) {
            for (const Replica& replica : content.replicas) {
                if (std::optional<Finding> finding = faultOf(tensor, content, replica)) {
                    layout.findings.push_back(std::move(*finding));
                    break;
                }
            }
        }
    }
}

void checkExpansion(const Layout& layout) {
    constexpr Index allowance = Index{4} << 30;
    constexpr Index factor = 1024;
    Index stored = 0;
    for (const File& file : layout.files)
        stored = checkedAdd(stored, file.stamp.size);
    Index expanded = 0;
    for (const Tensor& tensor : layout.tensors)
        for (const Content& content : tensor.contents)
            expanded = checkedAdd(expanded, bytesOf(content.dtype, elementsOf(tensor.shape)));
    if (layout.whole() && (expanded - allowance) / factor > stored)
        refuse("its views expand {} of files to {} of tensors, over the limit of {} times their size plus {}",
               formatBytes(stored), formatBytes(expanded), factor, formatBytes(allowance));
}

void nameUnreadableTensors(Layout& layout) {
    std::unordered_map<std::string_view, FileId> faulty;
    for (FileId file = 0; file < std::ssize(layout.files); ++file)
        if (layout.files[file].status != FileStatus::Ok)
            faulty.emplace(layout.files[file].name, file);
    if (faulty.empty())
        return;
    const PiecesByFile pieces(layout);
    // Under ZeRO-3 every missing rank takes a part of every tensor, and thousands of equal lists help nobody.
    Index namesLeft = 1'000'000;
    for (Finding& finding : layout.findings) {
        const auto file = faulty.find(finding.file);
        if (file == faulty.end() || finding.code == "stray_shard")
            continue;
        finding.rank = layout.files[file->second].rank;
        if (namesLeft <= 0 || !finding.tensors.empty())
            continue;
        std::unordered_set<const Tensor*> seen;
        for (const LocatedPiece& located : pieces.in(file->second))
            if (seen.insert(located.tensor).second)
                finding.tensors.push_back(located.tensor->name);
        namesLeft -= std::ssize(finding.tensors);
    }
}

} // namespace shardscope
