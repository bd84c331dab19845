#include "engine/layout/replicas.h"

#include "engine/layout/layout_index.h"

#include <cmath>
#include <cstring>
#include <set>

namespace shardscope {
namespace {

struct Difference {
    double size = -1;
    Index element = 0;
    std::size_t replica = 0;
    Index count = 0;
};

void measure(DType dtype, const std::byte* first, const std::byte* other, Range range, std::size_t replica,
             Difference& largest) {
    const Index width = bytesOf(dtype, 1);
    for (Index i = 0; i < range.size(); ++i) {
        if (std::memcmp(first + i * width, other + i * width, width) == 0)
            continue;
        double a = NAN;
        double b = NAN;
        if (canConvert(dtype, DType::F64)) {
            convertElements(dtype, first + i * width, DType::F64, reinterpret_cast<std::byte*>(&a), 1);
            convertElements(dtype, other + i * width, DType::F64, reinterpret_cast<std::byte*>(&b), 1);
        }
        if (a == b) // zeros of either sign
            continue;
        const double size = std::isnan(a - b) ? INFINITY : std::abs(a - b);
        ++largest.count;
        if (size > largest.size)
            largest = {size, range.begin + i, replica, largest.count};
    }
}

} // namespace

std::optional<FileId> firstFileOf(const Part& part) {
    std::optional<FileId> file;
    part.placement.forEachPiece({0, 1}, [&](const Piece& piece) { file = piece.address.file; });
    return file;
}

Coordinates holderOf(const Layout& layout, const Replica& replica) {
    const std::optional<FileId> file = replica.empty() ? std::nullopt : firstFileOf(replica.front());
    const Coordinates at = layout.topology.coordinatesOf(file ? layout.files[*file].rank : 0);
    return {0, at.tp, at.pp};
}

std::vector<std::size_t> stageCopiesOf(const Layout& layout, const Tensor& tensor, const Content& content) {
    const auto namesIt = [&](const Finding& each) {
        return each.code == finding::stageCopies && std::ranges::count(each.tensors, tensor.name) > 0;
    };
    std::vector<std::size_t> copies;
    if (content.combine != Combine::First || std::ranges::none_of(layout.findings, namesIt))
        return copies;
    std::set<int> stages;
    for (std::size_t replica = 0; replica < content.replicas.size(); ++replica)
        if (stages.insert(holderOf(layout, content.replicas[replica]).pp).second)
            copies.push_back(replica);
    return copies;
}

bool hasEqualReplicas(const Content& content) {
    return content.combine == Combine::Equal && content.replicas.size() > 1;
}

std::optional<Finding> compareReplicas(const Layout& layout, const Tensor& tensor, const Content& content,
                                       TensorReader& reader, Task& task) {
    const Index step = layout.folder.isDistant() ? 1 << 19 : 1 << 16;
    const Index count = elementsOf(tensor.shape);
    std::vector<std::byte> first(bytesOf(content.dtype, std::min(step, count)));
    std::vector<std::byte> other(first.size());
    Difference largest;
    for (Index at = 0; at < count; at += step) {
        const Range range{at, std::min(at + step, count)};
        const Index bytes = bytesOf(content.dtype, range.size());
        reader.read({tensor, content, 0}, range, content.dtype, first.data());
        for (std::size_t replica = 1; replica < content.replicas.size(); ++replica) {
            reader.read({tensor, content, replica}, range, content.dtype, other.data());
            if (std::memcmp(first.data(), other.data(), bytes) != 0)
                measure(content.dtype, first.data(), other.data(), range, replica, largest);
        }
        task.advance(bytes * std::ssize(content.replicas));
    }
    if (largest.count == 0)
        return std::nullopt;
    const auto fileOf = [&](std::size_t replica) -> const File& {
        return layout.files[pieceHolding(tensor, content, largest.element, replica)->piece.address.file];
    };
    return Finding{.code = "replicas_differ",
                   .message = fmt::format(
                       "the copies of {} ({}) differ: by up to {:.6g}, at {}, between ranks {} and {}", tensor.name,
                       content.role, largest.size, formatShape(unflatten(largest.element, tensor.shape)),
                       fileOf(0).rank, fileOf(largest.replica).rank),
                   .advice = "Convert with --replicas first or --replicas mean, or give the tensor another split rule.",
                   .file = fileOf(largest.replica).name,
                   .rank = fileOf(largest.replica).rank,
                   .tensors = {tensor.name},
                   .role = content.role,
                   .elementBegin = largest.element,
                   .elementEnd = largest.element + 1};
}

std::vector<Finding> compareReplicas(const Layout& layout,
                                     std::vector<std::pair<const Tensor*, const Content*>> contents, Task& task) {
    std::erase_if(contents, [](const auto& entry) { return !hasEqualReplicas(*entry.second); });
    if (contents.empty())
        return {};
    Index total = 0;
    for (const auto& [tensor, content] : contents)
        total += bytesOf(content->dtype, elementsOf(tensor->shape)) * std::ssize(content->replicas);
    task.begin("Comparing replicas", total);
    SourceFiles files(layout);
    std::vector<std::optional<Finding>> results(contents.size());
    parallelFor(
        std::ssize(contents),
        [&](Index i, int) {
            TensorReader reader(files);
            results[i] = compareReplicas(layout, *contents[i].first, *contents[i].second, reader, task);
        },
        isDistant(layout) ? distantRequests / 4 : workerCount());
    std::vector<Finding> findings;
    for (std::optional<Finding>& result : results)
        if (result)
            findings.push_back(std::move(*result));
    return findings;
}

} // namespace shardscope
